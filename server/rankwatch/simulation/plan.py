"""A synthetic job's shape, and the ops of its training step."""

import random
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rankwatch.wire.observations import Group

_NAMES = {"world": "default", "dp": "mesh_dp", "tp": "mesh_tp", "pp": "mesh_pp", "ep": "mesh_ep"}


class Step(NamedTuple):
    """One op of the program, after some computing."""

    axis: str
    name: str
    share: float
    """Of the training step's time."""
    line: int
    toward: int = 0
    """For a transfer, the neighbouring stage: -1 or 1."""
    elements: int = 4096


@dataclass(frozen=True)
class Plan:
    pp: int = 1
    dp: int = 1
    tp: int = 1
    ep: int = 1
    """Divides `dp`."""
    backend: str = "nccl"
    """On NCCL a rank queues a whole step's ops ahead. On gloo it waits in each."""
    per_node: int = 8
    step_seconds: float = 0.4
    microbatches: int = 1

    @property
    def size(self) -> int:
        return self.pp * self.dp * self.tp

    def stage(self, rank: int) -> int:
        return rank // (self.dp * self.tp)

    @cached_property
    def axes(self) -> list[str]:
        sizes = {"world": 2, "dp": self.dp, "tp": self.tp, "pp": self.pp, "ep": self.ep}
        return [axis for axis, size in sizes.items() if size > 1]

    def members(self, axis: str, rank: int) -> range:
        size, stride = {
            "world": (self.size, 1),
            "dp": (self.dp, self.tp),
            "tp": (self.tp, 1),
            "pp": (self.pp, self.dp * self.tp),
            "ep": (self.ep, self.tp),
        }[axis]
        first = rank - rank // stride % size * stride
        return range(first, first + size * stride, stride)

    def group(self, axis: str, rank: int) -> Group:
        members = self.members(axis, rank)
        runs = ((members.start, members.stop, members.step),)
        return Group(f"{axis}{members.start}", _NAMES[axis], self.backend, runs, 600.0)

    def program(self, stage: int) -> list[Step]:
        """All forward passes, then all backward ones, then the gradients and the loss."""
        share = 0.4 / self.microbatches / self.pp
        steps = []
        for direction, line in (1, 40), (-1, 60):
            for _ in range(self.microbatches):
                if 0 <= stage - direction < self.pp:
                    steps.append(Step("pp", "recv", 0, line, -direction))
                if self.tp > 1:
                    steps.append(Step("tp", "all_reduce", share / 2, line + 1))
                if self.ep > 1:
                    steps.append(Step("ep", "all_to_all", share / 2, line + 2))
                if 0 <= stage + direction < self.pp:
                    steps.append(Step("pp", "send", share * (1 + stage / 2), line + 3, direction))
        if self.dp > 1:
            steps.append(Step("dp", "all_reduce", 0.2, 80))
        return [*steps, Step("world", "all_reduce", 0.05, 90, elements=1)]


def random_plan(rng: random.Random, most_ranks: int = 32) -> Plan:
    while True:
        dp = rng.choice([1, 2, 3, 4, 6, 8])
        plan = Plan(
            pp=rng.choice([1, 1, 2, 3, 4]),
            dp=dp,
            tp=rng.choice([1, 1, 2, 4]),
            ep=rng.choice([size for size in (1, 1, 2, 4) if dp % size == 0]),
            backend=rng.choice(["nccl", "gloo"]),
            per_node=rng.choice([1, 2, 4, 8]),
            step_seconds=rng.uniform(0.2, 1.2),
            microbatches=rng.choice([1, 2]),
        )
        if 2 <= plan.size <= most_ranks:
            return plan


def plan_for(ranks: int) -> Plan:
    tp = next(size for size in (8, 4, 2, 1) if ranks % size == 0 and (ranks > size or size == 1))
    return Plan(dp=ranks // tp, tp=tp, step_seconds=0.8 if ranks <= 2048 else 2.0)
