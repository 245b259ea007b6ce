"""What can be injected into a synthetic job, and the verdict that each deserves."""

import random
from dataclasses import dataclass

from rankwatch.diagnosis.verdict import Kind
from rankwatch.simulation.plan import Plan

KINDS: dict[str, Kind | None] = {
    "blocked": "blocked",
    "gil": "blocked",
    "stopped": "frozen",
    "spins": "slow",
    "raises": "crashed",
    "killed": "crashed",
    "leaves": "crashed",
    "node_dies": "node_lost",
    "never_joins": "rendezvous",
    "other_op": "mismatch",
    "other_size": "mismatch",
    "other_order": "deadlock",
    "gpu_hangs": "device",
    "link_dies": "transport",
    "straggles": "straggler",
    "checkpoint": None,
    "short_pause": None,
    "graph_replay": None,
    "nothing": None,
}
FAULTS = [name for name, kind in KINDS.items() if kind]
HARMLESS = [name for name, kind in KINDS.items() if not kind]
HALTING = {"blocked", "gil", "stopped", "spins", "raises", "killed", "leaves", "node_dies"}
"""The rank's Python never gets to the op."""


@dataclass(frozen=True)
class Fault:
    name: str = "nothing"
    ranks: frozenset[int] = frozenset()
    at: float = 0
    """It strikes in the first training step that begins after this time."""
    index: int = 0
    """The op of that step."""
    seconds: float = 0
    """The length of a pause."""

    def culprits(self, plan: Plan) -> set[int]:
        """Where just two ranks disagree, nothing can tell which is right, and both are named."""
        if self.name == "link_dies":
            return set()
        rank = min(self.ranks, default=0)
        if self.name in ("other_op", "other_size", "other_order"):
            members = plan.members(plan.program(plan.stage(rank))[self.index].axis, rank)
            return set(members) if len(members) == 2 else {rank}
        return set(self.ranks)


def random_fault(rng: random.Random, plan: Plan, name: str, stall_after: float) -> Fault | None:
    """None if a job of this shape cannot have such a fault."""
    rank, at = rng.randrange(plan.size), rng.uniform(1, 3)
    program = plan.program(plan.stage(rank))
    ranks, places = {rank}, list(range(len(program)))
    if name in ("other_op", "gpu_hangs", "link_dies"):
        places = [index for index in places if not program[index].toward]
    elif name == "other_size":
        places = [index for index in places if program[index].name == "all_reduce"]
    elif name == "other_order":
        places = [index for index in places if program[index].axis == "dp"]
    elif name == "node_dies":
        first = rank - rank % plan.per_node
        ranks, places = set(range(first, min(first + plan.per_node, plan.size))), [0]
    elif name == "blocked" and plan.dp * plan.tp > 2 and rng.random() < 0.3:
        ranks, places = set(rng.sample(range(plan.dp * plan.tp), 2)), [0]
    elif name == "graph_replay":
        ranks, places = set(range(plan.size)), [0]
    elif name == "straggles":  # A rank is slow only beside others that do the same work.
        places = [0] if plan.dp * plan.tp > 1 else []
    if not places or (name == "gpu_hangs" and plan.backend == "gloo"):
        return None
    seconds = (
        rng.uniform(1, stall_after - 1.5)
        if name == "short_pause"
        else rng.uniform(1, 3 * stall_after)
    )
    return Fault(name, frozenset(ranks), at, rng.choice(places), seconds)
