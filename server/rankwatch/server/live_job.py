"""A job that this server is watching: when it is diagnosed, and what is stored of it."""

import asyncio
import copy
import functools
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

from msgspec.structs import replace

from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.diagnosis.endings import STOP_CODES
from rankwatch.diagnosis.snapshot import Pause, Snapshot
from rankwatch.diagnosis.verdict import Assessment, State
from rankwatch.server import findings, records
from rankwatch.server.crew import Crew
from rankwatch.server.docket import Docket
from rankwatch.server.picture import Agent, Picture
from rankwatch.server.rank_table import RankTable
from rankwatch.server.records import JOB_ENDED, JOB_LOST, Dump, Incident, Job, utc_now
from rankwatch.server.services import Services
from rankwatch.server.storage import dumps, history, jobs
from rankwatch.server.storage.ownership import LONGEST_SUSPENSION
from rankwatch.wire.messages import Report

Result = TypeVar("Result")

QUIET_SECONDS, TENSE_SECONDS, MIN_REST_SECONDS = 2.0, 0.2, 0.05
# Any trouble is news from an agent, so a large job that sends none can be left alone for longer.
LARGE_QUIET_SECONDS = 3.5
# The rest after a diagnosis, in multiples of its cost: before a verdict, and once it is out.
URGENT_REST, SETTLED_REST, MAX_REST_SECONDS = 1, 20, 3.0
WEIGH_SECONDS = 5.0
LARGE_FROM_AGENTS = 32
ROWS_FRESH_SECONDS, ROWS_USABLE_SECONDS = 2.0, 8.0
# A young job is sampled more often, so that its chart has a shape.
FIRST_SAVE_SECONDS, SAVE_SECONDS = 1.0, 9.0
# Agents retry within three seconds, and until they are back the picture has holes.
REJOIN_SECONDS = 4.0
GIVE_UP_SECONDS, GIVE_UP_SUSPENDED_SECONDS = 3600.0, LONGEST_SUSPENSION.total_seconds()
_RESOLUTIONS = {"finished": "the job finished", "lost": JOB_LOST}
log = logging.getLogger(__name__)


def _least_stillness(agents: list[Agent], now: float) -> float | None:
    """Seconds since any rank advanced, to within one."""
    least = None
    for agent in agents:
        for pulse in agent.pulses:
            still = now - agent.heard_at + pulse.still_seconds
            if pulse.counters and (least is None or still < least):
                least = still
        if least is not None and least < 1:
            break
    return least


class LiveJob:
    def __init__(
        self,
        services: Services,
        job: Job,
        key: str,
        token_id: str,
        incident: Incident | None,
        learnt: dict[Pause, float],
        is_new: bool,
    ) -> None:
        now = time.monotonic()
        self.job, self.key, self.token_id = job, key, token_id
        self.picture = Picture(now, job.attempt)
        self.picture.learnt = learnt
        self.crew = Crew(self.picture)
        self.docket = Docket(services, job, self.crew, learnt, incident)
        self.seen = Snapshot({}, {}, (), 0)
        self.assessment = Assessment(job.state, job.note)
        self.closed = asyncio.Event()
        self.hang_ups: set[Callable[[None], None]] = set()
        self._services = services
        self._blind_until = now if is_new else now + REJOIN_SECONDS
        self._stirred = asyncio.Event()
        self._rows = RankTable([], {})
        self._rows_at = self._seen_at = self._weighed_at = float("-inf")
        self._new_rows: asyncio.Task[None] | None = None
        self._saved_at = now
        self._samples = self._saves = 0
        self._members_changed = False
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
        if self.picture.take(agent, report, now) or report.roster or self.docket.incident:
            self._stirred.set()
        for dump in report.dumps:
            self.crew.take(agent, dump)

    def _restart(self, agent: Agent, now: float) -> None:
        seen = self.picture.snapshot(final=True)
        self._act(seen, diagnose(seen, now), now)
        self._save_members()
        self.picture.start_attempt(agent, now)
        self.docket.casebook.restart()
        self.job.attempt, self._rows_at = self.picture.attempt, float("-inf")
        self._services.database.write(jobs.start_attempt, self.job.id, self.job.attempt, utc_now())

    async def watch(self) -> None:
        while not self.job.ended_at:
            now = await self._next_turn()
            blind = now < self._blind_until or self._services.is_catching_up(now)
            if self.job.ended_at or (blind and not self._has_whole_ending()):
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
            if self._stirred.is_set() or self.docket.incident or self.assessment.state != "running":
                settled = self.docket.incident and not self.docket.casebook.is_unsettled
                rest = (time.monotonic() - now) * (SETTLED_REST if settled else URGENT_REST)
                await asyncio.sleep(
                    0 if self.job.ended_at else min(max(MIN_REST_SECONDS, rest), MAX_REST_SECONDS)
                )
        await self.stored()
        self.closed.set()

    async def _next_turn(self) -> float:
        """Wait for news, or for as long as the job can be left alone."""
        job, patience = self.job, LARGE_QUIET_SECONDS if self._is_large else QUIET_SECONDS
        unsettled = self.docket.casebook.is_unsettled or time.monotonic() < self._blind_until
        if unsettled or job.state == "waiting":
            patience = TENSE_SECONDS
        elif job.ranks_reporting < job.world_size:
            patience = QUIET_SECONDS / 4
        timer = asyncio.get_running_loop().call_later(patience, self._stirred.set)
        await self._stirred.wait()
        timer.cancel()
        self._stirred.clear()
        return time.monotonic()

    @property
    def _is_large(self) -> bool:
        return len(self.picture.agents) >= LARGE_FROM_AGENTS

    def _has_whole_ending(self) -> bool:
        return self.picture.is_over and len(self.picture.snapshot().ranks) >= self.job.world_size

    async def stored(self) -> None:
        await self.docket.stored()
        if self._stored:
            await asyncio.wrap_future(self._stored)

    async def _compute(self, work: Callable[[], Result]) -> Result:
        """A large job's work goes to a thread, so that it holds up no other job."""
        return await asyncio.to_thread(work) if self._is_large else work()

    async def _look(self, now: float) -> None:
        services, attempt = self._services, self.picture.attempt
        seen = self.picture.snapshot(final=self.picture.is_over)
        if self.docket.incident or now - self._weighed_at >= WEIGH_SECONDS:
            self._weighed_at = now
        else:
            seen = replace(seen, weigh_paces=False)
        assessment = await self._compute(lambda: diagnose(seen, now))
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
        elif now - self._saved_at >= min(SAVE_SECONDS, FIRST_SAVE_SECONDS + self._saves):
            self._saved_at, self._saves = now, self._saves + 1
            if services.database.has_room():
                self._save()
                self._save_sample()
                if self._members_changed:
                    self._save_members()

    def _act(self, seen: Snapshot, assessment: Assessment, now: float) -> None:
        self.seen, self.assessment, self._seen_at = seen, assessment, now
        if assessment.state == "suspended":
            self.picture.resumed_at = now
        job, before = self.job, (self.job.state, self.job.incident_id, self.job.world_size)
        if self.docket.review(assessment, seen, now):
            self._members_changed, self._rows_at = True, float("-inf")
            if self._is_large:  # People are about to look.
                self._new_rows = asyncio.create_task(self._renew_rows())
        job.state, job.note, incident = assessment.state, assessment.note, self._current_incident()
        if incident and incident.severity == "critical" and job.state not in ("suspended", "lost"):
            job.state, job.note = "stalled", incident.summary
        elif job.state == "stalled":
            job.state = "waiting"
        job.incident_id = self.docket.incident.id if self.docket.incident else None
        job.world_size = seen.world_size or job.world_size
        job.node_count = len({node.name for node in seen.nodes})
        heard = [agent for agent in self.picture.agents.values() if not agent.is_gone(now)]
        job.ranks_reporting = sum(len(agent.pulses) for agent in heard)
        job.updated_at = utc_now()
        if (still := _least_stillness(heard, now)) is not None:
            job.progress_at = job.updated_at - timedelta(seconds=min(max(0.0, still), 1e8))
        if before != (job.state, job.incident_id, job.world_size):
            self._save()

    def _current_incident(self) -> Incident | None:
        incident = self.docket.incident
        return incident if incident and incident.attempt == self.job.attempt else None

    async def dump(self, numbers: Collection[int]) -> Dump:
        answers, seen = await self.crew.dump(self.seen, numbers), self.seen
        dump = await self._compute(lambda: findings.dump_of(self.job.id, seen, numbers, answers))
        await self._services.database.run(dumps.save, dump, is_evidence=False)
        return dump

    def _row_maker(self) -> Callable[[], RankTable]:
        incident = self._current_incident()
        culprits = set(incident.culprits if incident else ())
        return functools.partial(
            findings.ranks_of, self.seen, self.assessment, culprits, self._seen_at
        )

    async def ranks(self) -> RankTable:
        """A large job's rows are renewed in the background, while the last are still served."""
        if not self._is_large:
            return self._row_maker()()
        age = time.monotonic() - self._rows_at
        if age > ROWS_FRESH_SECONDS and (self._new_rows is None or self._new_rows.done()):
            self._new_rows = asyncio.create_task(self._renew_rows())
        if age > ROWS_USABLE_SECONDS and self._new_rows:
            await asyncio.shield(self._new_rows)
        return self._rows

    async def _renew_rows(self) -> None:
        self._rows = await asyncio.to_thread(self._row_maker())
        self._rows_at = time.monotonic()

    def nodes(self) -> list[records.Node]:
        return findings.nodes_of(self.seen)

    def _save(self) -> None:
        services, job = self._services, copy.copy(self.job)
        self._stored = services.database.write(
            jobs.save, job, self.key, self.token_id, services.replica
        )

    def _save_members(self) -> None:
        self._members_changed = False
        job_id, attempt, seen, rows = self.job.id, self.job.attempt, self.seen, self._row_maker()
        self._services.database.write(
            lambda db: jobs.save_members(db, job_id, attempt, findings.nodes_of(seen), rows())
        )

    def _save_sample(self) -> None:
        pulses = ((number, rank.pulse) for number, rank in self.seen.ranks.items())
        if usage := {
            n: (sum(p.counters), p.cpu, p.bytes_per_second) for n, p in pulses if p.counters
        }:
            job = self.job
            self._services.database.write(
                history.add, job.id, utc_now(), job.attempt, self._samples, usage
            )
            self._samples += 1

    def give_up(self) -> None:
        """A new job has taken this one's name, and none of its agents is heard."""
        self.seen = self.picture.snapshot()
        self._end()
        self._stirred.set()

    def _end(self) -> None:
        job, docket = self.job, self.docket
        exits = [agent.exit for agent in self.picture.agents.values()]
        codes = [each.code if each else None for each in exits]
        job.exit_code = next(filter(None, codes), None if None in codes else 0)
        ordered = any(each and (each.ordered or each.code in STOP_CODES) for each in exits)
        faulted = docket.incident is not None and docket.incident.severity == "critical"
        state: State = "failed"
        if not job.exit_code and not docket.aborted:
            state = "finished" if job.exit_code == 0 else "lost"
        elif ordered and not faulted and not docket.aborted:
            state = "cancelled"
        job.state, job.ranks_reporting = state, 0
        job.ended_at = job.updated_at = utc_now()
        job.note = docket.incident.summary if docket.incident and state != "finished" else ""
        if state == "finished" and not ordered:
            docket.learn(docket.casebook.pauses)
        self._save_members()
        self._samples = 0  # The last sample is kept for as long as the first.
        self._save_sample()
        docket.resolve(
            "the job was aborted" if docket.aborted else _RESOLUTIONS.get(state, JOB_ENDED)
        )
        self._save()
