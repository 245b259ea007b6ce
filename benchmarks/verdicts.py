"""From a fault in a real job of four ranks to its webhook."""

import contextlib
import json
import signal
import sys
import time
from pathlib import Path

from rig import RANKWATCH, Receiver, Server, free_port, start_tasks, torchrun, until

from benchmarks.measuring import HERE, PEERS, spread, timed

WORKLOADS = HERE / "workloads.py"


def fault_time(rig):
    return float(
        until(
            lambda: (rig.folder / "fault").exists() and (rig.folder / "fault").read_text(),
            explain=rig.output,
        )
    )


def end_jobs(rig):
    until(lambda: rig.send(signal.SIGKILL, b"BENCHMARK_JOB") or not rig.living(b"BENCHMARK_JOB"))
    (rig.folder / "fault").unlink()


def fault_to_webhook(rig):
    with contextlib.closing(Receiver()) as receiver:
        server = Server(rig, receiver=receiver)
        for kind, runs in ("crash", 5), ("mismatch", 5), ("deadlock", 5), ("idle", 1):
            delays = []
            for run in range(runs):
                name = f"{kind}-{run}"
                rig.start(
                    [RANKWATCH, "run", "--job", name, *torchrun(4), WORKLOADS, "fault", kind],
                    server.env | {"BENCHMARK_JOB": "1"},
                )
                assert 1 in server.alert(name)["culprits"]
                arrived = next(
                    at
                    for _, _, body, at in receiver.requests
                    if json.loads(body)["data"]["job_name"] == name
                )
                delays.append(arrived - fault_time(rig))
                end_jobs(rig)
            yield f"{kind}, at default settings", spread(delays)


def ft_launcher(rig):
    """It reports a missed heartbeat, and no culprit. Its default timeouts are 45 and 60 minutes."""
    if not (PEERS / "ft_launcher").exists():
        yield "ft_launcher", "not installed"
        return
    options = [
        "--nproc-per-node=4",
        "--max-restarts=0",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
    ]
    launcher = rig.start(
        [
            PEERS / "ft_launcher",
            *options,
            "--ft-rank-heartbeat-timeout=1",
            WORKLOADS,
            "fault",
            "mismatch",
            "ft",
        ],
        {"BENCHMARK_JOB": "1"},
    )
    until(lambda: launcher.poll() is not None or (rig.folder / "fault").exists())
    if not (rig.folder / "fault").exists():
        yield "ft_launcher", f"does not run here: {rig.output().strip().splitlines()[-1][:120]}"
        return
    until(lambda: "Did not get subsequent heartbeat" in rig.output())
    yield (
        "mismatch to its log line, with the timeout lowered to 1 s",
        spread([time.time() - fault_time(rig)]),
    )


def torchfrtrace(rig):
    """It has dumps to read only once the op's timeout has passed, by default 10 minutes on NCCL."""
    for task in start_tasks(rig, None, "", "hangs.py dumps_after_timeout", 4, wrap=False):
        task.wait(90)
    (rig.folder / "dumps").mkdir()
    for dump in rig.folder.glob("trace_*"):
        dump.rename(rig.folder / "dumps" / dump.name)
    peer, answers = Path(sys.executable).with_name("torchfrtrace"), []
    times = [
        timed(lambda: answers.append(rig.call("dumps", "--prefix", "trace_", program=peer)))
        for _ in range(3)
    ]
    outcome = "fails on" if answers[0].returncode else "reads"
    yield f"after the timeout, it {outcome} the dumps of 4 gloo ranks in", spread(times)


def attach(rig):
    launcher = rig.start([*torchrun(8), WORKLOADS, "fault", "idle"])
    fault_time(rig)
    times, answers = [], []
    for _ in range(3):
        times.append(timed(lambda: answers.append(rig.call("attach", "--json", str(launcher.pid)))))
        assert json.loads(answers[-1].stdout)["culprits"] == [1]
    yield "attach to 8 ranks", spread(times)


ALL = [fault_to_webhook, ft_launcher, torchfrtrace, attach]
