"""When a job's verdicts open, change and resolve an incident. One fault is one incident."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rankwatch.diagnosis.snapshot import Pause, Rank, Snapshot
from rankwatch.diagnosis.verdict import WARNINGS, Assessment, Kind, Verdict

REFRESH_PATIENCE_SECONDS = 2.0
CHANGE_SECONDS = 2.0
CALM_SECONDS = 1.0
STRAGGLER_CALM_SECONDS = 60.0
CHANGES_TO_BE_BACK = 3
MAX_WATCHED = 64
MAX_REFRESHED = 256
_PROVED: frozenset[Kind] = frozenset({"mismatch", "deadlock", "crashed", "node_lost", "straggler"})


@dataclass
class Decision:
    resolution: str | None = None
    """Resolves the open incident, before anything else."""
    action: Literal["open", "update", "amend"] | None = None
    """An amendment improves the stored evidence, and alerts nobody."""
    refresh: list[int] = field(default_factory=list)
    learnt: dict[Pause, float] = field(default_factory=dict)


@dataclass
class Case:
    kind: Kind
    culprits: tuple[int, ...]
    attempt: int
    op: str | None
    origin: str | None = None
    history_of: tuple[int, ...] = ()
    witnesses: dict[int, int] = field(default_factory=dict)
    """The `changes` of ranks whose probes answered when the culprits were named."""

    @classmethod
    def of(cls, verdict: Verdict, seen: Snapshot, attempt: int) -> "Case":
        blames = verdict.culprits and verdict.kind not in WARNINGS
        ranks = filter(None, map(seen.ranks.get, _named(verdict) if blames else ()))
        witnesses = {rank.number: rank.pulse.changes for rank in ranks if _answers(rank)}
        return cls(
            verdict.kind,
            verdict.culprits,
            attempt,
            verdict.op,
            verdict.origin,
            verdict.history_of,
            witnesses,
        )

    def has_faded(self, seen: Snapshot) -> bool:
        """Whether the job is where it was, and only less can be seen of it."""
        ranks = list(filter(None, map(seen.ranks.get, self.witnesses)))
        unmoved = all(rank.pulse.changes == self.witnesses[rank.number] for rank in ranks)
        return unmoved and not all(map(_answers, ranks))


def _named(verdict: Verdict) -> list[int]:
    return [*verdict.waiting[:MAX_WATCHED], *verdict.culprits[:MAX_WATCHED]]


def _standing(seen: Snapshot, numbers: tuple[int, ...]) -> list[Rank]:
    ranks = filter(None, map(seen.ranks.get, numbers[:MAX_REFRESHED]))
    return [r for r in ranks if r.pulse.standstill and not (r.ending and r.ending.gone)]


def _answers(rank: Rank) -> bool:
    return rank.inspection is not None and rank.inspection.answered


class _Mark(NamedTuple):
    """How far a rank had come when the job stood still."""

    pid: int
    changes: int
    device_seconds: float

    @classmethod
    def of(cls, rank: Rank) -> "_Mark":
        waited = rank.inspection.device_seconds if rank.inspection else 0
        return cls(rank.process.pid, rank.pulse.changes, waited)

    def is_passed_by(self, rank: Rank) -> bool:
        before, look = self.changes if rank.process.pid == self.pid else 0, rank.inspection
        if rank.pulse.changes >= before + CHANGES_TO_BE_BACK:
            return True
        # A job that replays graphs moves no counter, but it does come back from its GPU.
        return look is not None and look.answered and look.device_seconds < self.device_seconds


class Casebook:
    def __init__(self, case: Case | None = None) -> None:
        self.case = case
        self.pauses: dict[Pause, float] = {}
        self._watched: dict[int, _Mark] = {}
        self._asked_at: float | None = None
        self._asked_about: Kind | None = None
        self._differs_since: float | None = None
        self._calm_since: float | None = None

    @property
    def is_unsettled(self) -> bool:
        return self._asked_at is not None or self._differs_since is not None

    def review(self, assessment: Assessment, seen: Snapshot, attempt: int, now: float) -> Decision:
        verdict, case, decision = assessment.verdict, self.case, Decision()
        for pause, seconds in assessment.pauses.items():
            self.pauses[pause] = max(seconds, self.pauses.get(pause, 0))
        troubled = verdict is not None and verdict.kind != "straggler"
        if troubled or assessment.pauses or (case and not self._watched):
            self._watch(seen, verdict)
        calm = assessment.state == "running" and not assessment.pauses
        calm = calm and not (verdict and case and case.kind == "straggler")
        self._calm_since = (self._calm_since or now) if calm else None
        if self._is_back(seen, now):
            decision.learnt, self.pauses, self._watched = self.pauses, {}, {}
            if case:
                decision.resolution = (
                    "the job went on" if case.attempt == attempt else "the job was restarted"
                )
                case = self.case = None
        if verdict is None:
            self._asked_at = self._differs_since = None
        elif case is None or self._is_another_fault(case, verdict, attempt):
            if self._is_confirmed(verdict, seen, now, decision):
                if case:
                    decision.resolution = (
                        "the job was restarted"
                        if case.attempt != attempt
                        else "a worse fault followed"
                    )
                decision.action = "open"
        else:
            decision.action = self._change(case, verdict, seen, attempt, now)
        if verdict and decision.action:
            self.case = Case.of(verdict, seen, attempt)
            self._asked_at = self._differs_since = None
        return decision

    def restart(self) -> None:
        """A pause that ended in a restart is not one that the job came back from."""
        self.pauses, self._watched = {}, {}

    def _watch(self, seen: Snapshot, verdict: Verdict | None) -> None:
        named = _named(verdict) if verdict else []
        still = named or [number for number, rank in seen.ranks.items() if rank.pulse.standstill]
        ranks = [seen.ranks[number] for number in still or seen.ranks if number in seen.ranks]
        self._watched = {rank.number: _Mark.of(rank) for rank in ranks[: 2 * MAX_WATCHED]}

    def _is_back(self, seen: Snapshot, now: float) -> bool:
        """Only progress counts. A verdict can also vanish because its evidence did."""
        if self._calm_since is None or not (self.case or self.pauses):
            return False
        patience = (
            STRAGGLER_CALM_SECONDS if self.case and self.case.kind == "straggler" else CALM_SECONDS
        )
        failing = any(r.ending and (r.ending.error or r.ending.code) for r in seen.ranks.values())
        if failing or now - self._calm_since < patience:
            return False
        return any(
            (rank := seen.ranks.get(number)) and not rank.ending and mark.is_passed_by(rank)
            for number, mark in self._watched.items()
        )

    def _is_another_fault(self, case: Case, verdict: Verdict, attempt: int) -> bool:
        if case.attempt != attempt:  # A job that fails again before it gets going has one fault.
            return verdict.kind != case.kind
        if case.kind == "slow":
            return verdict.kind == "crashed"
        return case.kind == "straggler" and verdict.kind != "straggler"

    def _is_confirmed(
        self, verdict: Verdict, seen: Snapshot, now: float, decision: Decision
    ) -> bool:
        """A verdict that rests on time and stacks must hold again on a look that was taken for it.

        Else a rank that has just gone on, but not yet said so, could be blamed.
        """
        if verdict.kind in _PROVED or seen.final:
            return True
        ranks = _standing(seen, verdict.culprits or verdict.waiting)
        if verdict.op is None or not ranks:
            ranks += _standing(seen, verdict.waiting[:1])
        if self._asked_at is None or self._asked_about != verdict.kind:
            self._asked_at, self._asked_about = now, verdict.kind
            decision.refresh = [rank.number for rank in ranks]
        fresh = all(rank.inspected_at > self._asked_at for rank in ranks)
        return fresh or now - self._asked_at >= REFRESH_PATIENCE_SECONDS

    def _change(
        self, case: Case, verdict: Verdict, seen: Snapshot, attempt: int, now: float
    ) -> Literal["update", "amend"] | None:
        if (verdict.kind, verdict.culprits) == (case.kind, case.culprits):
            self._differs_since = None
            if verdict.origin and not case.origin:
                return "update"
            # A waiter's probe may answer only after the alert has gone out.
            has_op = verdict.op and not case.op and case.kind != "crashed"
            return "amend" if has_op or (case.history_of and not verdict.history_of) else None
        # When a stalled job is ended, by its watchdog or by hand, the stall stays the story.
        ending = seen.final or verdict.kind in ("crashed", "node_lost") or case.kind == "crashed"
        ending = ending or any(
            rank.ending and (rank.ending.code or rank.ending.error) for rank in seen.ranks.values()
        )
        milder = verdict.kind in WARNINGS and case.kind not in WARNINGS
        if (
            milder
            or (case.attempt == attempt and not ending and case.has_faded(seen))
            or (ending and verdict.kind != case.kind and case.kind != "slow")
            or (ending and case.kind != "crashed" and verdict.kind == case.kind)
        ):
            self._differs_since = None
            return None
        self._differs_since = self._differs_since or now
        return "update" if seen.final or now - self._differs_since >= CHANGE_SECONDS else None
