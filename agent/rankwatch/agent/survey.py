"""Finds the jobs that run on this machine, from /proc alone."""

from collections import defaultdict
from dataclasses import dataclass

from rankwatch.agent import procfs, spy
from rankwatch.agent.launch import launch_of, master_in, task_identity
from rankwatch.agent.probe_link import Identity
from rankwatch.wire.observations import Launch

# A probe that is going to speak does so within this time of its process having loaded torch.
PROBE_SECONDS = 4.0


@dataclass
class Found:
    pid: int
    identity: Identity
    root: int
    """Its launcher, or itself if it has none."""


def has_torch(pid: int) -> bool:
    return procfs.is_python(pid) and "libtorch_cpu" in procfs.read_all(f"{pid}/maps")


def launch_by(pid: int) -> Launch | None:
    return launch_of(procfs.arguments(pid), procfs.environment(pid))


def root_of(pid: int) -> int:
    """The outermost Python that started a process, with only shells between."""
    root, uid = pid, procfs.owner(pid)
    for ancestor in procfs.ancestors(pid):
        stat = procfs.stat(ancestor)
        if procfs.owner(ancestor) != uid or stat is None:
            break
        if procfs.is_python(ancestor):
            if not has_torch(ancestor):
                break
            root = ancestor
            if launch_by(ancestor):
                break
        elif stat.name not in ("sh", "bash", "dash", "numactl"):
            break
    return root


def _spawn_index(pid: int) -> int | None:
    """mp.spawn sets no variable. The index is the first argument of the function that it runs."""
    try:
        frames = [frame for thread in spy.dump(pid, with_locals=True) for frame in thread.frames]
    except spy.SpyError:
        return None
    if any(frame.name == "_worker_loop" for frame in frames):
        return None
    wraps = (
        f for f in frames if f.name == "_wrap" and f.filename.endswith("multiprocessing/spawn.py")
    )
    values = (each.repr or "" for frame in wraps for each in frame.locals or () if each.name == "i")
    return next((int(value) for value in values if value.isdecimal()), None)


def ranks_among(pids: list[int]) -> list[Found]:
    """`pids` have torch loaded. Parents come before their children."""
    environments = {pid: procfs.environment(pid) for pid in pids}
    launchers = set(filter(launch_by, pids))
    found: dict[int, Found] = {}
    unnumbered: dict[int, list[int]] = defaultdict(list)
    for pid in sorted(set(pids) - launchers, key=lambda pid: len(procfs.ancestors(pid))):
        environment, ancestors = environments[pid], procfs.ancestors(pid)
        identity = task_identity(environment)
        inherited = (task_identity(environments[a]) == identity for a in ancestors if a in found)
        if identity and not any(inherited):
            found[pid] = Found(
                pid, Identity(*identity, "starting", master_in(environment)), root_of(pid)
            )
        elif (
            not identity
            and ancestors
            and ancestors[0] in environments
            and ancestors[0] not in found
        ):
            unnumbered[ancestors[0]].append(pid)
    for parent, children in unnumbered.items():
        for pid, identity in _numbered(parent, children, environments).items():
            master = master_in(environments[children[0]])
            found[pid] = Found(pid, Identity(*identity, "starting", master), root_of(parent))
    return list(found.values())


def _numbered(
    parent: int, children: list[int], environments: dict[int, dict[str, str]]
) -> dict[int, tuple[int, int]]:
    local = {pid: environments[pid].get("LOCAL_RANK", "") for pid in children}
    if (
        all(number.isdecimal() for number in local.values())
        and "LOCAL_RANK" not in environments[parent]
    ):
        # Lightning: the parent is local rank 0, and starts the others.
        first, count = environments[children[0]], len(children) + 1
        node, size = first.get("NODE_RANK", "0"), first.get("WORLD_SIZE", str(count))
        if not (node.isdecimal() and size.isdecimal()):
            return {}
        numbers = {parent: 0} | {pid: int(number) for pid, number in local.items()}
        ranks = {pid: int(node) * count + number for pid, number in numbers.items()}
        return {pid: (rank, int(size)) for pid, rank in ranks.items() if rank < int(size)}
    indexes = {pid: index for pid in children if (index := _spawn_index(pid)) is not None}
    return {pid: (index, max(indexes.values()) + 1) for pid, index in indexes.items()}


def torch_processes() -> list[int]:
    return list(filter(has_torch, procfs.numbers_in("")))
