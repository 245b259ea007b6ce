"""Carries out the casebook's decisions on one job: it stores, alerts, learns and aborts."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future

from rankwatch.diagnosis.snapshot import Pause, Snapshot
from rankwatch.diagnosis.verdict import WARNINGS, Assessment, Verdict
from rankwatch.server import findings, scribe
from rankwatch.server.casebook import Case, Casebook
from rankwatch.server.crew import Crew
from rankwatch.server.records import EventType, Incident, Job
from rankwatch.server.services import Services
from rankwatch.server.storage import incidents, pauses
from rankwatch.server.text import incident_lines

EXPECTED_SECONDS = 86400.0


class Docket:
    def __init__(
        self,
        services: Services,
        job: Job,
        crew: Crew,
        learnt: dict[Pause, float],
        incident: Incident | None,
    ) -> None:
        self.incident = incident
        self.casebook = Casebook(
            Case(incident.kind, tuple(incident.culprits), incident.attempt, incident.op)
            if incident
            else None
        )
        self.aborted = False
        self._services, self._job, self._crew, self._learnt = services, job, crew, learnt
        self._opened_at = 0.0
        self._expected = False
        self._stored: Future[None] | None = None

    async def stored(self) -> None:
        if self._stored:
            await asyncio.wrap_future(self._stored)

    def review(self, assessment: Assessment, seen: Snapshot, now: float) -> bool:
        """Return whether the incident has changed."""
        verdict = assessment.verdict
        decision = self.casebook.review(assessment, seen, self._job.attempt, now)
        self.learn(decision.learnt)
        if decision.resolution:
            self.resolve(decision.resolution)
        self._crew.inspect(seen, decision.refresh)
        if decision.action == "open":
            self._expected, self._opened_at = False, now
        if verdict and decision.action and not self._expected:
            self._record(verdict, seen, quietly=decision.action == "amend")
            if decision.action == "open":
                self._crew.inspect(seen, verdict.history_of, history=True)
        if self.incident and verdict and self._is_time_to_abort(verdict, seen, now):
            self._abort(self.incident)
        return bool(decision.action or decision.resolution)

    def learn(self, seen: Mapping[Pause, float]) -> None:
        longest = {
            pause: max(seconds, self._learnt.get(pause, 0)) for pause, seconds in seen.items()
        }
        if longest:
            self._learnt.update(longest)
            self._services.database.write(pauses.save, self._job, longest)

    def _record(self, verdict: Verdict, seen: Snapshot, quietly: bool) -> None:
        services, job, earlier = self._services, self._job, self.incident
        incident = self.incident = findings.incident_of(verdict, seen, job.name, job.id)
        evidence = findings.evidence_of(job.id, seen)
        if earlier:
            incident.id, evidence.id = earlier.id, earlier.dump_id or evidence.id
            incident.opened_at, incident.began_at = earlier.opened_at, earlier.began_at
        incident.owner, incident.attempt, incident.dump_id = job.owner, job.attempt, evidence.id
        incident.url = f"{services.config.public_url}/incidents/{incident.id}"
        services.incidents[incident.kind] += not earlier
        event: EventType | None = "incident.updated" if earlier else "incident.opened"
        if quietly:
            event = None
        else:
            self._crew.notify("\n".join(incident_lines(incident)))
        endpoints = services.config.endpoints
        self._alert(services.database.write(scribe.record, incident, event, endpoints, evidence))

    def resolve(self, resolution: str) -> None:
        if self.incident is None:
            return
        self.incident = None
        write, endpoints = self._services.database.write, self._services.config.endpoints
        self._alert(write(scribe.resolve, self._job.id, resolution, endpoints, self._expected))
        if not self._job.ended_at:
            self._crew.notify(f"resolved: {resolution}")

    def _alert(self, stored: Future[None]) -> None:
        self._stored = stored
        asyncio.wrap_future(stored).add_done_callback(lambda _: self._services.courier.wake())

    def accept_as_expected(self) -> None:
        """Stay quiet about this pause, now and wherever the job stops at the same line again."""
        self._expected = True
        self.learn(dict.fromkeys(self.casebook.pauses, EXPECTED_SECONDS))
        self.resolve("it was marked as expected")

    def _is_time_to_abort(self, verdict: Verdict, seen: Snapshot, now: float) -> bool:
        if (
            self.aborted
            or seen.final
            or verdict.kind in WARNINGS
            or not seen.settings.abort_on_hang
        ):
            return False
        # After a crash the launcher gets its chance to restart; after a mismatch, the search for
        # where the call sites parted gets its own.
        unfinished = verdict.kind == "crashed" or bool(verdict.history_of)
        return not unfinished or now - self._opened_at >= seen.settings.stall_after

    def _abort(self, incident: Incident) -> None:
        """Writes are in order, so once this note is stored, the evidence is too."""
        self.aborted = True
        noted = self._services.database.write(
            incidents.note, incident.id, "The job was told to end (--on-hang abort)"
        )
        asyncio.wrap_future(noted).add_done_callback(lambda _: self._crew.abort(incident.summary))
