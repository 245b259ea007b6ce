"""What the launchers' arguments and connections say of a job that does not start."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.diagnosis.evidence import classes
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Node
from rankwatch.diagnosis.verdict import Suspect
from rankwatch.diagnosis.wording import agree, names_text, rank_list, ranks_text


class Cause(NamedTuple):
    summary: str
    advice: str
    nodes: list[Node]
    suspect: Suspect = "environment"


def arrivals(situation: Situation) -> Iterator[str]:
    by_reach: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for node in situation.snapshot.nodes:
        if node.startup and node.startup.reach and not node.exit:
            by_reach[node.startup.reach, node.startup.master, node.startup.detail].append(node.name)
    for (reach, master, detail), names in list(by_reach.items())[:4]:
        told = {
            "listening": f"listens as the master, {master}",
            "connected": f"connected to {master}",
            "open": f"can reach {master}, but has not connected",
            "unresolved": f"cannot resolve {master}: {detail}",
            "refused": f"refused by {master} ({detail})",
            "filtered": f"no answer from {master} ({detail})",
            "timeout": detail,
        }
        yield f"{names_text(names) or 'a node'}: {told[reach]}"


def causes(situation: Situation, absent: list[int]) -> Iterator[Cause]:
    """Faults of the launch, the most certain first."""
    snapshot = situation.snapshot
    nodes = [node for node in snapshot.nodes if not node.exit]
    by_node_rank: dict[int, list[Node]] = defaultdict(list)
    by_reach: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.launch and node.launch.node_rank is not None:
            by_node_rank[node.launch.node_rank].append(node)
        if node.startup:
            by_reach[node.startup.reach].append(node)
    if cut_off := by_reach["unresolved"]:
        host = _master(cut_off[0]).rpartition(":")[0]
        yield Cause(
            f"{_names(cut_off)} cannot resolve the master's name, {host}",
            "Give the master as an IP address, or as a name that every node can resolve.",
            cut_off,
        )
    for node_rank, claimants in by_node_rank.items():
        if len(claimants) > 1:
            yield Cause(
                f"{_names(claimants)} each claim node rank {node_rank}",
                "Give every node its own --node-rank, from 0 up. Under Slurm, expand "
                "$SLURM_NODEID inside srun.",
                claimants,
            )
    if twins := snapshot.duplicates:
        claimants = [twins[0].node, snapshot.ranks[twins[0].number].node]
        yield Cause(
            f"more than one process claims {ranks_text({twin.number for twin in twins})}, "
            f"on {_names(claimants)}",
            "Give every process its own RANK.",
            claimants,
        )
    sizes = classes(situation.ranks, lambda number: situation.ranks[number].process.world_size)
    if len(sizes) > 1:
        odd, usual = (situation.ranks[side[0]].process.world_size for side in (sizes[0], sizes[-1]))
        yield Cause(
            f"{ranks_text(sizes[0])} {agree(sizes[0], 'expects', 'expect')} a world of "
            f"{odd}, and the others one of {usual}",
            "Give every process the same WORLD_SIZE.",
            [situation.ranks[n].node for n in sizes[0]],
        )
    if failed := [node for node in snapshot.nodes if node.exit and node.exit.code]:
        yield Cause(
            f"the command on {_names(failed)} failed before its ranks joined",
            "Read that node's output.",
            failed,
            "unknown",
        )
    master_is_up = bool(by_reach["listening"]) or (bool(situation.ranks) and 0 not in absent)
    if cut_off := by_reach["filtered"]:
        yield Cause(
            f"{_names(cut_off)} {agree(cut_off, 'gets', 'get')} no answer from the master, "
            f"{_master(cut_off[0])}: the port is filtered",
            "Open that port between the nodes, or give an address of the master that they "
            "can route to.",
            cut_off,
        )
    if (cut_off := by_reach["refused"]) and master_is_up:
        yield Cause(
            _refusal(cut_off),
            "The master listens elsewhere. Give every node the same master address and "
            "port, and not a loopback one.",
            cut_off,
        )
    if timed_out := by_reach["timeout"]:
        master = _master(timed_out[0])
        what = (
            f"could not connect to the master, {master}"
            if master
            else "gave up waiting for the others to join"
        )
        yield Cause(
            f"{_names(timed_out)} {what}",
            "Check that every node has started, with its own node rank, and reaches the "
            "master's port.",
            timed_out if master else [],
        )
    expected = max((node.launch.nodes for node in nodes if node.launch), default=0)
    if len(nodes) < expected and not situation.ranks:
        missing = set(range(expected)) - by_node_rank.keys()
        which = f"; node rank {rank_list(missing)} is missing" if by_node_rank else ""
        refused = (
            f", and the master's port, {_master(cut_off[0])}, refused the connection"
            if cut_off
            else ""
        )
        yield Cause(
            f"only {len(nodes)} of {expected} nodes have started{which}{refused}",
            "Start the missing nodes, or lower --nnodes to the number that the scheduler gives.",
            [],
        )
    if cut_off and not absent:
        yield Cause(
            _refusal(cut_off),
            "Nothing listens there. Give the address of the node that has rank 0.",
            cut_off,
        )


def _refusal(nodes: list[Node]) -> str:
    return f"the master's address, {_master(nodes[0])}, refused the connection from {_names(nodes)}"


def _names(nodes: list[Node]) -> str:
    return names_text(node.name for node in nodes) or "a node"


def _master(node: Node) -> str:
    return node.startup.master if node.startup else ""
