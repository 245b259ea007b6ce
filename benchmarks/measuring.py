"""Meters, and how their figures are written."""

import os
import re
import statistics
import time
from pathlib import Path

HERE = Path(__file__).parent
PEERS = Path(os.environ.get("TEST_ENVIRONMENTS", ".environments"), "peers/bin").absolute()


def spread(values, unit="s", digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} {unit} ({low:,.{digits}f} to {high:,.{digits}f}, n={len(values)})"


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cpu_seconds(pid):
    """Of all its threads, to the nanosecond."""
    return time.clock_gettime((~pid << 3) | 2)


def thread_cpu_seconds(pid, tid):
    return int(Path(f"/proc/{pid}/task/{tid}/schedstat").read_text().split()[0]) / 1e9


def mebibytes(pid, field):
    """Pss counts the pages that processes share once. VmHWM is the peak resident size."""
    text = Path(f"/proc/{pid}/{'status' if field.startswith('Vm') else 'smaps_rollup'}").read_text()
    return int(re.search(rf"^{field}:\s+(\d+)", text, re.M)[1]) / 1024


def shares(read, windows=5, seconds=4):
    """How fast a counter grows, in each of several windows."""
    rates = []
    for _ in range(windows):
        before, began = read(), time.perf_counter()
        time.sleep(seconds)
        rates.append((read() - before) / (time.perf_counter() - began))
    return rates
