"""Which of a command's processes are its ranks."""

from collections.abc import Iterator

from rankwatch.agent import procfs, redaction
from rankwatch.agent.launch import launch_of, task_identity
from rankwatch.agent.outsider import Outsider
from rankwatch.agent.probe_link import Identity, ProbeLink
from rankwatch.agent.rank import Rank
from rankwatch.agent.survey import PROBE_SECONDS, has_torch
from rankwatch.probe.secrets import secrets_in
from rankwatch.wire.messages import Roster
from rankwatch.wire.observations import Launch


class Census:
    """A rank is found by its launcher's variables at first. What torch says then replaces that."""

    def __init__(self, root: int, stall_after: float) -> None:
        self.root, self._stall_after = root, stall_after
        self.ranks: dict[int, Rank] = {}
        self.launch: Launch | None = None
        self.generation = 0
        self.version = 0
        self._launchers: set[int] = set()

    def living(self) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank.alive]

    def roster(self) -> Roster:
        ranks = self.ranks.values()
        groups = {group.id: group for rank in ranks for group in rank.identity.groups}
        return Roster(
            self.generation, tuple(rank.process() for rank in ranks), tuple(groups.values())
        )

    def search(self, now: float) -> None:
        for pid, (rank, world_size) in self._tasks_under(self.root):
            # Without a launcher, a Python that follows a rank is more likely a script's next step.
            follows = not self._launchers and any(
                r.identity.phase != "starting"
                for r in self.ranks.values()
                if r.identity.rank == rank
            )
            if pid not in self.ranks and not follows:
                self._admit(pid, Identity(rank, world_size, "starting"), now)

    def adopt_the_probeless(self, now: float) -> None:
        """A script may have replaced PYTHONPATH, or Python may ignore it."""
        for rank in self.living():
            if rank.link:
                rank.outsider = None
            elif not rank.outsider and has_torch(rank.pid):
                rank.torch_since = rank.torch_since or now
                if now - rank.torch_since > PROBE_SECONDS:
                    self.adopt(rank.pid, rank.identity, now)

    def _tasks_under(self, pid: int) -> Iterator[tuple[int, tuple[int, int]]]:
        if pid in self.ranks:
            return
        if pid not in self._launchers and procfs.is_python(pid):
            environment = procfs.environment(pid)
            launch = launch_of(procfs.arguments(pid), environment)
            if launch:
                self.launch = launch
                self._launchers.add(pid)
            elif identity := task_identity(environment):
                # Under srun a launcher's helpers inherit its task number.
                if not self._launchers or "LOCAL_RANK" in environment:
                    yield pid, identity
                return
        for child in procfs.children(pid):
            yield from self._tasks_under(child)

    def claim(self, link: ProbeLink, now: float) -> None:
        """Take a probe's word for who it is, unless it belongs to another world."""
        identity = link.identity
        if identity is None:
            return
        rank = self.ranks.get(link.pid)
        if rank is None or rank.identity.phase == "starting":
            self._demote(link.pid)
            for other in self.living():
                its = other.identity
                if its.phase in ("starting", "left") or other.end:
                    continue
                # Such as an inference engine that a rank starts, with a rank 0 of its own.
                if its.rank == identity.rank or (its.world_size, its.master) != (
                    identity.world_size,
                    identity.master,
                ):
                    return
        rank = rank or self._admit(link.pid, identity, now)
        if rank is not None:
            rank.identity, rank.link, rank.outsider = identity, link, None
            self.version += 1

    def adopt(self, pid: int, identity: Identity, now: float) -> None:
        """Follow a rank that has no probe by its stacks."""
        rank = self.ranks.get(pid) or self._admit(pid, identity, now)
        if rank and not rank.link and not rank.outsider:
            rank.outsider = Outsider(pid, identity)

    def _demote(self, pid: int) -> None:
        """A supposed rank that starts a real one is a launcher."""
        for ancestor in procfs.ancestors(pid):
            rank = self.ranks.get(ancestor)
            if rank and rank.identity.phase == "starting":
                self._launchers.add(ancestor)
                self._drop(rank)

    def _admit(self, pid: int, identity: Identity, now: float) -> Rank | None:
        for rank in self.living():
            rank.demise.check(now)
        holder = next((r for r in self.ranks.values() if r.identity.rank == identity.rank), None)
        if holder and holder.alive and identity.phase == "starting":
            return None
        ended = [rank for rank in self.ranks.values() if not rank.alive]
        # After an elastic restart a node's ranks may have other numbers.
        renumbered = not self.living() and any(r.identity.phase != "starting" for r in ended)
        if holder in ended or renumbered:
            self.generation += any(r.identity.phase != "starting" or r.demise.code for r in ended)
            for rank in ended:
                self._drop(rank)
        elif holder:
            self._drop(holder)
        redaction.learn(secrets_in(procfs.environment(pid)))
        self.ranks[pid] = Rank(pid, identity, now, self._stall_after)
        self.version += 1
        return self.ranks[pid]

    def _drop(self, rank: Rank) -> None:
        rank.demise.close()
        del self.ranks[rank.pid]
        self.version += 1
