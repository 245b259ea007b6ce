"""A job that this server is watching: it diagnoses the job, and acts on what it finds."""

import asyncio
import contextlib
import copy
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta

from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.diagnosis.snapshot import Pause, Snapshot
from rankwatch.diagnosis.verdict import WARNINGS, Assessment, State, Verdict
from rankwatch.server import findings, records, scribe
from rankwatch.server.alerts.courier import Courier
from rankwatch.server.casebook import Case, Casebook, Decision
from rankwatch.server.config import Config
from rankwatch.server.picture import Agent, Picture
from rankwatch.server.records import Dump, Incident, Job, new_id, utc_now
from rankwatch.server.storage import dumps, history, incidents, jobs, pauses
from rankwatch.server.storage.database import Database
from rankwatch.server.text import incident_lines
from rankwatch.wire.messages import Abort, Downward, Inspect, Notice, Report, TakeDump
from rankwatch.wire.observations import Inspection

QUIET_SECONDS = 1.0
BUSY_SECONDS = 0.05
MAX_DIAGNOSIS_SHARE = 0.5
QUIET_DIAGNOSIS_SHARE = 0.02
THREAD_FROM_AGENTS = 32
# A young job is sampled more often, so that its chart has a shape.
FIRST_SAVE_SECONDS, SAVE_SECONDS = 1.0, 10.0
DUMP_SECONDS = 5.0
# Agents retry within three seconds, and until they are back the picture has holes.
REJOIN_SECONDS = 4.0
OWN_PAUSE_SECONDS = 2.0
GIVE_UP_SECONDS = 3600.0
GIVE_UP_SUSPENDED_SECONDS = 7 * 86400.0
EXPECTED_SECONDS = 86400.0
log = logging.getLogger(__name__)


@dataclass
class Services:
    config: Config
    database: Database
    courier: Courier
    replica: str = field(default_factory=new_id)
    heartbeats: int = 0
    diagnoses: int = 0
    diagnosis_seconds: float = 0
    diagnosed_at: float = 0
    failures: int = 0
    incidents: Counter[str] = field(default_factory=Counter)


@dataclass
class _DumpRequest:
    awaited: dict[tuple[str, int], int]
    answers: dict[int, Inspection] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class LiveJob:
    def __init__(
        self,
        services: Services,
        job: Job,
        key: str,
        token_id: str,
        incident: Incident | None,
        is_new: bool,
    ) -> None:
        now = time.monotonic()
        self.job, self.key, self.token_id, self.incident = job, key, token_id, incident
        self.picture = Picture(now, job.attempt)
        self.seen = Snapshot({}, {}, (), 0)
        self.assessment = Assessment(job.state, job.note)
        self.closed = asyncio.Event()
        self.hang_ups: set[Callable[[None], None]] = set()
        self._services = services
        self._casebook = Casebook(
            Case(incident.kind, tuple(incident.culprits), incident.attempt) if incident else None
        )
        self._blind_until = now if is_new else now + REJOIN_SECONDS
        self._stirred = asyncio.Event()
        self._ranks: list[records.Rank] | None = None
        self._dumps: dict[str, _DumpRequest] = {}
        self._saved_at = self._opened_at = now
        self._samples = self._saves = 0
        self._members_changed = self._aborted = self._expected = False
        self._stored: Future[None] | None = None

    def take(self, agent: Agent, report: Report) -> None:
        now = time.monotonic()
        if report.exit and report.exit.moved and len(self.picture.agents) == 1:
            agent.exit, self.job.ended_at = report.exit, utc_now()
            self._stored = self._services.database.write(jobs.discard, self.job.id)
            self._stirred.set()
            return
        if report.roster:
            self._members_changed = True
            if self.picture.begins_attempt(agent, report.roster, now):
                self._restart(agent, now)
        if self.picture.take(agent, report, now) or report.roster or self._casebook.case:
            self._stirred.set()
        for dump in report.dumps:
            if request := self._dumps.get(dump.id):
                for inspection in dump.inspections:
                    if (
                        number := request.awaited.pop((agent.hello.agent, inspection.pid), None)
                    ) is not None:
                        request.answers[number] = inspection
                if not request.awaited:
                    request.complete.set()

    def _restart(self, agent: Agent, now: float) -> None:
        seen = self.picture.snapshot(final=True)
        self._act(seen, diagnose(seen, now), now)
        self._save_members()
        self.picture.start_attempt(agent, now)
        self._casebook.restart()
        self.job.attempt = self.picture.attempt
        self._services.database.write(jobs.start_attempt, self.job.id, self.job.attempt, utc_now())

    async def watch(self) -> None:
        cost = 0.0
        while not self.job.ended_at:
            waiting = self.assessment.state == "waiting" or self._casebook.is_unsettled
            quiet = 0.2 if waiting else max(QUIET_SECONDS, min(cost / QUIET_DIAGNOSIS_SHARE, 2.0))
            asleep_at = time.monotonic()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stirred.wait(), quiet)
            self._stirred.clear()
            if self.job.ended_at:
                break
            now = time.monotonic()
            if now - asleep_at > quiet + OWN_PAUSE_SECONDS:  # We stood still, not the nodes.
                self._blind_until = now + OWN_PAUSE_SECONDS
            if now < self._blind_until and not self._has_whole_ending():
                continue
            try:
                await self._look(now)
            except Exception:  # The boundary: one job's odd data must not end its watch.
                self._services.failures += 1
                log.exception("cannot diagnose job %s", self.job.id)
                self.job.note = "the diagnosis failed; see the server's log"
                if self.picture.is_over:
                    self._end()
                await asyncio.sleep(QUIET_SECONDS)
            cost = time.monotonic() - now
            if not self.job.ended_at:
                await asyncio.sleep(max(BUSY_SECONDS, cost * (1 / MAX_DIAGNOSIS_SHARE - 1)))
        await self.stored()
        self.closed.set()

    def _has_whole_ending(self) -> bool:
        return self.picture.is_over and len(self.picture.snapshot().ranks) >= self.job.world_size

    async def stored(self) -> None:
        if self._stored:
            await asyncio.wrap_future(self._stored)

    async def _look(self, now: float) -> None:
        services, attempt = self._services, self.picture.attempt
        seen = self.picture.snapshot(final=self.picture.is_over)
        large = len(seen.nodes) >= THREAD_FROM_AGENTS
        assessment = await asyncio.to_thread(diagnose, seen, now) if large else diagnose(seen, now)
        services.diagnoses += 1
        services.diagnosis_seconds += time.monotonic() - now
        services.diagnosed_at = time.time()
        if attempt != self.picture.attempt or self.job.ended_at:
            return
        self._act(seen, assessment, now)
        silent = now - max(node.heard_at for node in seen.nodes)
        suspended = assessment.state == "suspended"
        if seen.final or silent > (GIVE_UP_SUSPENDED_SECONDS if suspended else GIVE_UP_SECONDS):
            self._end()
        elif now - self._saved_at >= min(SAVE_SECONDS, FIRST_SAVE_SECONDS + self._saves / 4):
            self._saved_at, self._saves = now, self._saves + 1
            if services.database.has_room():
                self._save()
                self._save_sample()
                if self._members_changed:
                    self._save_members()

    def _act(self, seen: Snapshot, assessment: Assessment, now: float) -> None:
        self.seen, self.assessment, self._ranks = seen, assessment, None
        decision = self._casebook.review(assessment, seen, self.picture.attempt, now)
        job, before = self.job, (self.job.state, self.job.incident_id, self.job.world_size)
        self._carry_out(decision, assessment.verdict, now)
        job.state, job.note = assessment.state, assessment.note
        incident = self.incident
        if (
            incident
            and incident.severity == "critical"
            and job.state not in ("suspended", "lost")
            and incident.attempt == job.attempt
        ):
            job.state, job.note = "stalled", incident.summary
        elif job.state == "stalled" and not incident:
            job.state = "waiting"
        job.incident_id = incident.id if incident else None
        job.world_size = seen.world_size or job.world_size
        job.node_count = len({node.name for node in seen.nodes})
        heard = [
            ranks
            for agent in self.picture.agents.values()
            if not agent.is_gone(now)
            for ranks in agent.view()[1]
        ]
        job.ranks_reporting = len(heard)
        if moved := [rank.still_since for rank in heard if rank.pulse.counters]:
            job.progress_at = utc_now() - timedelta(seconds=min(max(0.0, now - max(moved)), 1e8))
        job.updated_at = utc_now()
        if before != (job.state, job.incident_id, job.world_size):
            self._save()

    def _carry_out(self, decision: Decision, verdict: Verdict | None, now: float) -> None:
        self._learn(decision.learnt)
        if decision.resolution:
            self._resolve(decision.resolution)
        self._ask(decision.refresh, history=False)
        if decision.action == "open":
            self._expected, self._opened_at = False, now
        if verdict and decision.action and not self._expected:
            self._record(verdict, decision.action)
            if decision.action == "open":
                self._ask(verdict.history_of, history=True)
        if self.incident and verdict and self._is_time_to_abort(verdict, now):
            self._aborted = True
            self._abort_task = asyncio.create_task(self._abort(self.incident))

    def _learn(self, seen: dict[Pause, float]) -> None:
        learnt = self.picture.learnt
        if longest := {
            pause: max(seconds, learnt.get(pause, 0)) for pause, seconds in seen.items()
        }:
            learnt.update(longest)
            self._services.database.write(pauses.save, self.job, longest)

    def _record(self, verdict: Verdict, action: str) -> None:
        services, earlier = self._services, self.incident
        incident = findings.incident_of(verdict, self.seen, self.job.name, self.job.id)
        evidence = findings.evidence_of(self.job.id, self.seen)
        if earlier:
            incident.id, incident.opened_at, incident.began_at = (
                earlier.id,
                earlier.opened_at,
                earlier.began_at,
            )
            evidence.id = earlier.dump_id or evidence.id
        incident.owner, incident.attempt, incident.dump_id = (
            self.job.owner,
            self.job.attempt,
            evidence.id,
        )
        incident.url = f"{services.config.public_url}/incidents/{incident.id}"
        self.incident = incident
        event: records.EventType = "incident.updated" if earlier else "incident.opened"
        services.incidents[incident.kind] += not earlier
        quiet = action == "amend"
        self._alert(
            services.database.write(
                scribe.record,
                incident,
                None if quiet else event,
                services.config.endpoints,
                evidence,
            )
        )
        self._members_changed = True
        if not quiet:
            self._tell_all(Notice("\n".join(incident_lines(incident))), first_only=True)

    def _resolve(self, resolution: str) -> None:
        if self.incident:
            services, self.incident = self._services, None
            self._alert(
                services.database.write(
                    scribe.resolve,
                    self.job.id,
                    resolution,
                    services.config.endpoints,
                    self._expected,
                )
            )
            if not self.job.ended_at:
                self._tell_all(Notice(f"resolved: {resolution}"), first_only=True)

    def _alert(self, stored: Future[None]) -> None:
        self._stored = stored
        asyncio.wrap_future(stored).add_done_callback(lambda _: self._services.courier.wake())

    def accept_as_expected(self) -> None:
        """Stay quiet about this pause, now and wherever the job stops at the same line again."""
        self._expected = True
        self._learn(dict.fromkeys(self._casebook.pauses, EXPECTED_SECONDS))
        self._resolve("it was marked as expected")
        self._stirred.set()

    def _is_time_to_abort(self, verdict: Verdict, now: float) -> bool:
        if self._aborted or verdict.kind in WARNINGS or not self.seen.settings.abort_on_hang:
            return False
        # After a crash the launcher gets its chance to restart; after a mismatch, the search for
        # where the call sites parted gets its own.
        unfinished = verdict.kind == "crashed" or bool(verdict.history_of)
        return not unfinished or now - self._opened_at >= self.seen.settings.stall_after

    async def _abort(self, incident: Incident) -> None:
        await self.stored()
        self._services.database.write(
            incidents.note, incident.id, "The job was told to end (--on-hang abort)"
        )
        self._tell_all(Abort(incident.summary))

    def _tell_all(self, message: Downward, first_only: bool = False) -> None:
        for agent in self.picture.agents.values():
            if agent.send:
                agent.send(message)
                if first_only:
                    return

    def _by_agent(self, numbers: Iterable[int]) -> dict[str, dict[int, int]]:
        found: dict[str, dict[int, int]] = defaultdict(dict)
        for number in numbers:
            if (rank := self.seen.ranks.get(number)) and not (rank.ending and rank.ending.gone):
                found[rank.node.agent][rank.process.pid] = number
        return found

    def _send(self, agent_id: str, message: Downward) -> bool:
        agent = self.picture.agents.get(agent_id)
        if agent and agent.send:
            agent.send(message)
        return bool(agent and agent.send)

    def _ask(self, numbers: Iterable[int], history: bool) -> None:
        for agent_id, pids in self._by_agent(numbers).items():
            self._send(agent_id, Inspect(tuple(pids), history))

    @property
    def dumps_under_way(self) -> int:
        return len(self._dumps)

    async def dump(self, numbers: Collection[int]) -> Dump:
        request_id, request = new_id(), _DumpRequest({})
        self._dumps[request_id] = request
        try:
            for agent_id, pids in self._by_agent(numbers).items():
                if self._send(agent_id, TakeDump(request_id, tuple(pids))):
                    request.awaited.update(
                        ((agent_id, pid), number) for pid, number in pids.items()
                    )
            if request.awaited:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(request.complete.wait(), DUMP_SECONDS)
        finally:
            del self._dumps[request_id]
        dump = findings.dump_of(self.job.id, self.seen, numbers, request.answers)
        await self._services.database.run(dumps.save, dump, is_evidence=False)
        return dump

    def ranks(self) -> list[records.Rank]:
        if self._ranks is None:
            culprits = (
                set(self.incident.culprits)
                if self.incident and self.incident.attempt == self.job.attempt
                else set()
            )
            self._ranks = findings.ranks_of(self.seen, self.assessment, culprits, time.monotonic())
        return self._ranks

    def nodes(self) -> list[records.Node]:
        named = {
            node.name: node
            for node in sorted(self.seen.nodes, key=lambda node: bool(node.exit and node.exit.code))
        }
        return [
            records.Node(name, node.exit.code if node.exit else None, dict(node.facts))
            for name, node in sorted(named.items())
        ]

    def _save(self) -> None:
        services = self._services
        self._stored = services.database.write(
            jobs.save, copy.copy(self.job), self.key, self.token_id, services.replica
        )

    def _save_members(self) -> None:
        self._members_changed = False
        self._services.database.write(
            jobs.save_members, self.job.id, self.job.attempt, self.nodes(), self.ranks()
        )

    def _save_sample(self) -> None:
        usage = {
            n: (sum(r.pulse.counters), r.pulse.cpu, r.pulse.bytes_per_second)
            for n, r in self.seen.ranks.items()
            if r.pulse.counters
        }
        if usage:
            self._services.database.write(
                history.add, self.job.id, utc_now(), self.job.attempt, self._samples, usage
            )
            self._samples += 1

    def give_up(self) -> None:
        """A new job has taken this one's name, and none of its agents is heard."""
        self.seen = self.picture.snapshot()
        self._end()
        self._stirred.set()

    def _end(self) -> None:
        job, incident = self.job, self.incident
        exits = [agent.exit for agent in self.picture.agents.values()]
        codes = [each.code for each in exits if each]
        job.exit_code = next(
            (code for code in codes if code), 0 if all(exits) and None not in codes else None
        )
        faulted = incident is not None and incident.severity == "critical"
        state: State = "failed"
        if job.exit_code == 0 and not self._aborted:
            state = "finished"
        elif not job.exit_code and not self._aborted:
            state = "lost"
        elif not faulted and any(each and each.ordered for each in exits):
            state = "cancelled"
        job.state, job.ended_at, job.updated_at, job.ranks_reporting = (
            state,
            utc_now(),
            utc_now(),
            0,
        )
        job.note = incident.summary if incident and state != "finished" else ""
        if state == "finished" and not any(each and each.ordered for each in exits):
            self._learn(self._casebook.pauses)
        self._save_members()
        self._samples = 0  # The last sample is kept for as long as the first.
        self._save_sample()
        self._resolve(
            "the job was aborted"
            if self._aborted
            else {"finished": "the job finished", "lost": "the job was never heard of again"}.get(
                state, "the job ended"
            )
        )
        self._save()
