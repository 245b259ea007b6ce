"""Finds the jobs that run on this machine, from /proc alone."""

from dataclasses import dataclass

from rankwatch.agent import procfs
from rankwatch.agent.launch import launch_of, master_in, task_identity
from rankwatch.agent.numbering import ranks_started_by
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


def ranks_among(pids: list[int]) -> list[Found]:
    """`pids` have torch loaded. Parents come before their children."""
    environments = {pid: procfs.environment(pid) for pid in pids}
    launchers = set(filter(launch_by, pids))
    found: dict[int, Found] = {}
    parents: list[int] = []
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
            parents.append(ancestors[0])
    for parent in dict.fromkeys(parents):
        if parent in found:  # A forked rank's helpers have its frames, and are no ranks.
            continue
        for pid, numbered in ranks_started_by(parent).items():
            found.setdefault(pid, Found(pid, numbered, root_of(parent)))
    return list(found.values())


def torch_processes() -> list[int]:
    return list(filter(has_torch, procfs.numbers_in("")))
