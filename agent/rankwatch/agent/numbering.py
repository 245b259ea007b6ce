"""The ranks of launchers that set no rank variable: Lightning and mp.spawn."""

from rankwatch.agent import procfs, spy
from rankwatch.agent.launch import master_in
from rankwatch.agent.probe_link import Identity


def ranks_started_by(parent: int) -> dict[int, Identity]:
    """By pid, with those that have yet to load torch."""
    children = [pid for pid in procfs.children(parent) if procfs.is_python(pid)]
    return _by_lightning(parent, children) or _by_spawn(parent, children)


def _by_lightning(parent: int, children: list[int]) -> dict[int, Identity]:
    """The parent is local rank 0. Its children are the others, and its own helpers."""
    environments = {pid: procfs.environment(pid) for pid in children}
    given = {pid: each.get("LOCAL_RANK", "") for pid, each in environments.items()}
    local = {pid: int(number) for pid, number in given.items() if number.isdecimal()}
    local = {pid: number for pid, number in local.items() if number}
    if not local or "LOCAL_RANK" in procfs.environment(parent):
        return {}
    first, count = environments[next(iter(local))], len(local) + 1
    node, size = first.get("NODE_RANK", "0"), first.get("WORLD_SIZE", str(count))
    if not (node.isdecimal() and size.isdecimal()):
        return {}
    ranks = {pid: int(node) * count + number for pid, number in ({parent: 0} | local).items()}
    return {
        pid: Identity(rank, int(size), "starting", master_in(first))
        for pid, rank in ranks.items()
        if rank < int(size)
    }


def _by_spawn(parent: int, children: list[int]) -> dict[int, Identity]:
    """A child's index is an argument of the function that it runs. They start in that order."""
    count = _number_in(_frames(parent), "start_processes", "nprocs") or 0
    indexes, importing = {}, []
    for pid in children:
        frames = _frames(pid)
        functions = {frame.name.rpartition(".")[2] for frame in frames}
        index = _number_in(frames, "_wrap", "i")
        if index is not None and "_worker_loop" not in functions:
            indexes[pid] = index
        elif "_bootstrap" not in functions and "--multiprocessing-fork" in procfs.arguments(pid):
            importing.append(pid)
    indexes |= zip(importing, sorted(set(range(count)) - set(indexes.values())), strict=False)
    size = max([count, *(index + 1 for index in indexes.values())])
    return {
        pid: Identity(index, size, "starting", master_in(procfs.environment(pid)), is_local=True)
        for pid, index in indexes.items()
    }


def _frames(pid: int) -> list[spy.SpiedFrame]:
    try:
        main = spy.main_thread(pid, spy.dump(pid, with_locals=True))
    except spy.SpyError:
        return []
    return main.frames if main else []


def _number_in(frames: list[spy.SpiedFrame], function: str, variable: str) -> int | None:
    own = (
        f for f in frames if f.name == function and f.filename.endswith("multiprocessing/spawn.py")
    )
    values = (each.repr or "" for f in own for each in f.locals or () if each.name == variable)
    return next((int(value) for value in values if value.isdecimal()), None)
