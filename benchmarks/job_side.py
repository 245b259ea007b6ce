"""What watching costs a job and its node."""

import functools
import re
import sys
import time
from collections import defaultdict

from rig import RANKWATCH, Server, children_of, free_port, torchrun, until

from benchmarks.measuring import HERE, PEERS, cpu_seconds, mebibytes, shares, spread, timed

WORKLOADS = HERE / "workloads.py"


def step_time(rig):
    """One rank, so that an op is as short as it can be and no network adds noise."""
    server, results = Server(rig), defaultdict(list)
    job = [WORKLOADS, "tiny_collectives"]
    ways = {
        "bare, recorder off": ([sys.executable, *job], {"TORCH_FR_BUFFER_SIZE": "0"}),
        "bare": ([sys.executable, *job], {}),
        "rankwatch": ([RANKWATCH, "run", sys.executable, *job], server.env),
    }
    if (PEERS / "probing").exists():
        ways["probing"] = [PEERS / "python", *job], {"PROBING": "1"}
    for _ in range(5):
        for way, (command, env) in ways.items():
            env = env | {
                "RANK": "0",
                "WORLD_SIZE": "1",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free_port()),
            }
            if found := re.search(
                rb"result (\S+) (\S+)", rig.call(*command[1:], program=command[0], env=env).stdout
            ):
                results[way].append((float(found[1]), 1000 * float(found[2])))
    for way in ways:
        yield (
            f"{way}: an op",
            spread([op for op, _ in results[way]], "µs") if results[way] else "does not run here",
        )
        if results[way] and not way.startswith("bare"):
            yield (
                f"{way}: CPU of its threads in the rank",
                spread([cpu for _, cpu in results[way]], "ms/s"),
            )


def agent_cost(rig):
    server = Server(rig)
    run = rig.start(
        [RANKWATCH, "run", "--job", "job", *torchrun(8), WORKLOADS, "with_workers"], server.env
    )
    until(lambda: "step 25" in rig.output())
    ours = [run.pid, *children_of(run.pid)[1:]]
    memory = lambda: sum(mebibytes(pid, "Pss") for pid in ours)  # noqa: E731 - used twice
    before = memory()
    yield (
        "CPU, for 8 ranks with 2 workers each",
        spread(
            [100 * share for share in shares(lambda: sum(map(cpu_seconds, ours)))], "% of a core"
        ),
    )
    yield (
        "memory (PSS) of its three processes, then 20 s later",
        f"{before:.1f} MiB, {memory():.1f} MiB",
    )


def start_and_relay(rig):
    server = Server(rig)

    def start_delay(prefix):
        began = time.time()
        return (
            float(rig.call(*prefix[1:], "date", "+%s.%N", program=prefix[0], env=server.env).stdout)
            - began
        )

    yield (
        "the command starts later by",
        spread(
            [start_delay([RANKWATCH, "run"]) - start_delay(["env"]) for _ in range(10)], digits=3
        ),
    )
    log = rig.folder / "log"
    log.write_text(
        "".join(
            f"step {n} loss {1 / (n + 1):.6f} lr 3e-4 grad_norm 0.71 tokens/s 120345\n"
            for n in range(1_000_000)
        )
    )
    source, size = "cat " + f"{log} " * 15, 15 * log.stat().st_size / 1e6
    for way, line in (
        ("rankwatch", f"{RANKWATCH} run {source}"),
        ("tee", f"{source} | tee /dev/null"),
    ):
        relay = functools.partial(
            rig.call, "-c", f"{line} | cat >/dev/null", program="sh", env=server.env
        )
        yield (
            f"{size:,.0f} MB of log through {way}",
            spread([size / timed(relay) for _ in range(3)], "MB/s", 0),
        )


ALL = [step_time, agent_cost, start_and_relay]
