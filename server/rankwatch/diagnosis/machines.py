"""What a node's own evidence adds: its GPUs, its kernel, its ports, and how it differs."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from rankwatch.diagnosis.known_messages import recognise
from rankwatch.diagnosis.snapshot import Node, Rank
from rankwatch.wire.observations import Gpu

MAX_LINES = 3
MAX_COMPARED = 64
_XID_BUS = re.compile(r"Xid \(PCI:\w+:(\w\w:\w\w)")


def gpu_of(rank: Rank) -> Gpu | None:
    """A rank may also have a stray context on GPU 0, which it then shares with its neighbours."""
    used = [gpu for gpu in rank.node.hardware.gpus if rank.process.pid in gpu.pids]
    return min(used, key=lambda gpu: len(gpu.pids), default=None)


def gpu_fault(rank: Rank) -> str:
    gpu = gpu_of(rank)
    if gpu is None or gpu.fault:
        return gpu.fault if gpu else ""
    for line in rank.node.hardware.kernel:
        bus, known = _XID_BUS.search(line.text), recognise(line.text)
        if bus and bus[1].lower() == gpu.bus and known and known.suspect == "hardware":
            return line.text
    return ""


def facts_about(
    culprits: Sequence[Rank], blamed: Sequence[Node], everyone: Sequence[Node]
) -> Iterator[str]:
    for rank in culprits[:2]:
        if gpu := gpu_of(rank):
            yield f"rank {rank.number} uses {gpu.name}: {gpu.fault or gpu.load}"
    nodes = list({node.name: node for node in blamed or everyone}.values())
    ports = (
        f"on {node.name}, InfiniBand port {port}" for node in nodes for port in node.hardware.ports
    )
    yield from list(ports)[:MAX_LINES]
    yield from list(_differences(nodes, everyone))[:MAX_LINES]


def _differences(nodes: Sequence[Node], everyone: Sequence[Node]) -> Iterator[str]:
    """Where these nodes differ from most of the others."""
    sample = list({node.name: node.facts for node in everyone if node.facts}.items())[:MAX_COMPARED]
    names = sorted({name for _, facts in sample for name in facts})
    usual = {name: Counter(facts.get(name, "unset") for _, facts in sample) for name in names}
    reported = set()
    for node in nodes:
        for name in sorted({*names, *node.facts}) if node.facts else ():
            own = node.facts.get(name, "unset")
            others = usual.get(name, Counter({"unset": len(sample)})) - Counter({own: 1})
            common = next(iter(others.most_common(1)), (own, 0))[0]
            if own != common and name not in reported:
                reported.add(name)
                yield f"{node.name} differs from the other nodes: {name} is {own}, not {common}"
