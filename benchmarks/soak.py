"""Long checks of the verdicts. They are not timings, so other work may run beside them."""

import contextlib
import subprocess
import time

from rig import JOBS, RANKWATCH, Receiver, Server, children_of, torchrun

from rankwatch.simulation.faults import FAULTS, HARMLESS
from rankwatch.simulation.trial import random_trial

from benchmarks.measuring import mebibytes

PAUSES = (
    "checkpoint evaluation compilers upload checkpoint_in_thread polled_child slow_sample "
    "marker_file graph_replay overlapped_ops uneven_pipeline early_joiner"
)


def simulated_faults(rig):
    for names, runs in (FAULTS, 10_000), (HARMLESS, 2000):
        trials = (random_trial(1000 + seed, names[seed % len(names)]) for seed in range(runs))
        complaints = [trial.complaint for trial in trials if trial.complaint]
        yield (
            f"wrong, missing or doubled alerts in {runs:,} runs of {len(names)} kinds",
            len(complaints),
        )
        yield from (("", complaint) for complaint in complaints[:10])


def healthy_soak(rig):
    """Twelve kinds of pause, each 45 s long and each twice, at default settings."""
    with contextlib.closing(Receiver()) as receiver:
        server, began = Server(rig, receiver=receiver), time.monotonic()
        command = [
            RANKWATCH,
            "run",
            "--job",
            "soak",
            *torchrun(3),
            JOBS / "healthy.py",
            "pauses",
            *PAUSES.split() * 2,
        ]
        run, sizes = rig.start(command, server.env | {"PAUSE_SECONDS": "45"}), []
        while (code := run.poll()) is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(120)
            with contextlib.suppress(OSError, IndexError):  # It has ended.
                sizes.append(f"{mebibytes(children_of(run.pid)[1], 'VmRSS'):.1f}")
        yield "the agent's resident MiB, every two minutes", " ".join(sizes)
        yield (
            "the job",
            f"ran for {(time.monotonic() - began) / 60:.1f} min, and exited with {code}",
        )
        yield "alerts", [alert["summary"] for alert in receiver.alerts("soak")]


ALL = [simulated_faults, healthy_soak]
