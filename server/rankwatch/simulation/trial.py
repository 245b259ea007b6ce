"""Runs a synthetic job past the server's own logic, on a made-up clock."""

import heapq
import random
from dataclasses import dataclass

from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.server.casebook import Casebook
from rankwatch.server.picture import Picture
from rankwatch.simulation.actors import FIRST_PID, nodes_of
from rankwatch.simulation.faults import KINDS, Fault, random_fault
from rankwatch.simulation.plan import Plan, random_plan
from rankwatch.simulation.timeline import Timeline
from rankwatch.wire.messages import Hello, Settings

SETTINGS = Settings(stall_after=5, busy_after=20)
MAX_DELAY_SECONDS = 0.15
AFTERMATH_SECONDS = 3.0


@dataclass
class Trial:
    plan: Plan
    fault: Fault
    alerts: list[Verdict]

    @property
    def complaint(self) -> str | None:
        kind = KINDS[self.fault.name]
        wanted = [(kind, self.fault.culprits(self.plan))] if kind else []
        got = [(verdict.kind, set(verdict.culprits)) for verdict in self.alerts]
        return None if got == wanted else f"{self.plan} {self.fault}: wanted {wanted}, got {got}"


def random_trial(seed: int, fault_name: str) -> Trial:
    rng = random.Random(f"{seed} {fault_name}")
    while True:
        plan = random_plan(rng)
        if fault := random_fault(rng, plan, fault_name, SETTINGS.stall_after):
            return run_trial(plan, fault, rng, 120 if fault_name == "straggles" else 40)


def run_trial(plan: Plan, fault: Fault, rng: random.Random, seconds: float) -> Trial:
    """Each node reports at its own moments, and each report takes its own time to arrive."""
    nodes = nodes_of(Timeline(plan, fault, rng), rng)
    picture, casebook, alerts = Picture(0), Casebook(), []
    agents = [
        picture.join(Hello(node.name, "job", "", node.name, settings=SETTINGS), 0) for node in nodes
    ]
    due = sorted((rng.random(), index) for index in range(len(nodes)))
    now = 0.0
    while now < seconds:
        now += rng.uniform(0.1, 0.6)
        while due and due[0][0] <= now:
            at, index = heapq.heappop(due)
            if report := nodes[index].report(max(0.0, at - rng.uniform(0, MAX_DELAY_SECONDS))):
                picture.take(agents[index], report, at)
                heapq.heappush(due, (at + (0.5 if nodes[index].stalled else 1.0), index))
        seen = picture.snapshot()
        assessment = diagnose(seen, now)
        decision = casebook.review(assessment, seen, 1, now)
        for number in decision.refresh:
            nodes[number // plan.per_node].refresh({FIRST_PID + number})
        if assessment.verdict and decision.action:
            alerts.append(assessment.verdict)
            seconds = min(seconds, now + AFTERMATH_SECONDS)
    return Trial(plan, fault, alerts)
