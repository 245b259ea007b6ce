"""A node's own evidence: its GPUs, its kernel's log and its InfiniBand ports.

A sick driver hangs its callers, so NVML is asked through nvidia-smi, which can be left behind.
"""

import contextlib
import csv
import os
import re
import shutil
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from rankwatch.wire.observations import Gpu, Hardware, Line

DEADLINE_SECONDS = 3.0
MAX_KERNEL_LINES = 12
INFINIBAND = Path("/sys/class/infiniband")
KERNEL_LOG = "/dev/kmsg"
_TELLING = re.compile(
    rb"NVRM: Xid|fallen off the bus|Killed process|nfs: server|amdgpu.*GPU (reset|hang)"
)
_GPU_FIELDS = (
    "pci.bus_id,index,name,utilization.gpu,power.draw,ecc.errors.uncorrected.volatile.total"
)
_UNWELL = re.compile(r"GPU is lost|requires reset|Unknown Error|ERR!")
_NO_HANDLE = re.compile(r"device handle for GPU\S*?([0-9a-fA-F]{2}:[0-9a-fA-F]{2})\.\d:? (.*)")


def _bus(address: str) -> str:
    """`00000000:3B:00.0` as the kernel's log writes it: `3b:00`."""
    return address.lower().rpartition(".")[0][-5:]


def _ask_nvml(query: str) -> str:
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=subprocess.STDOUT
    )
    try:
        return process.communicate(timeout=DEADLINE_SECONDS)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        process.kill()  # Without a wait: it may be in uninterruptible sleep.
        raise


def read_gpus(known: dict[str, Gpu]) -> dict[str, Gpu]:
    """By bus. A GPU that is lost no longer lists its processes, so those are remembered."""
    pids: dict[str, set[int]] = {bus: set(gpu.pids) for bus, gpu in known.items()}
    for row in csv.reader(
        _ask_nvml("--query-compute-apps=gpu_bus_id,pid").splitlines(), skipinitialspace=True
    ):
        if len(row) == 2 and row[1].isdecimal():
            pids.setdefault(_bus(row[0]), set()).add(int(row[1]))
    answer, gpus = _ask_nvml(f"--query-gpu={_GPU_FIELDS}"), {}
    for row in csv.reader(answer.splitlines(), skipinitialspace=True):
        if len(row) == 6:
            bus, (index, name, busy, power, errors) = _bus(row[0]), row[1:]
            unwell = _UNWELL.search(" ".join(row))
            fault = f"{errors} uncorrected ECC errors" if errors.isdecimal() and int(errors) else ""
            gpus[bus] = Gpu(
                bus,
                f"GPU {index} ({name})",
                tuple(sorted(pids.get(bus, ()))),
                f"{busy}% busy, {power} W",
                unwell[0] if unwell else fault,
            )
    for bus, reason in _NO_HANDLE.findall(answer):
        name = known[bus.lower()].name if bus.lower() in known else f"the GPU at {bus}"
        gpus[bus.lower()] = Gpu(
            bus.lower(),
            name,
            tuple(sorted(pids.get(bus.lower(), ()))),
            "",
            f"no device handle: {reason[:80]}",
        )
    return gpus


def read_ports() -> dict[str, tuple[str, int]]:
    """Each port's state, and how often its link has gone down."""
    ports = {}
    for port in INFINIBAND.glob("*/ports/*"):
        with contextlib.suppress(OSError, ValueError):
            downed = port / "counters/link_downed"
            state = (port / "state").read_text().rpartition(":")[2].strip()
            ports[f"{port.parts[-3]}/{port.name}"] = (
                state,
                int(downed.read_text()) if downed.exists() else 0,
            )
    return ports


class HardwareWatch:
    """Reports what has changed since the job began: an unused port is often down for good."""

    def __init__(self) -> None:
        self.version = 0
        self.gpus: dict[str, Gpu] = {}
        self._old_faults: dict[str, str] | None = None
        self._first_ports: dict[str, tuple[str, int]] | None = None
        self._ports: tuple[str, ...] = ()
        self._unseen: dict[str, str] = {}
        self._kernel: deque[tuple[str, float]] = deque(maxlen=MAX_KERNEL_LINES)
        self._thread: threading.Thread | None = None
        self._log: int | None = None
        self.looked_at = float("-inf")
        try:
            self._log = os.open(KERNEL_LOG, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._log, 0, os.SEEK_END)
        except OSError as error:
            self._unseen["kernel"] = (
                f"the kernel's log, with its Xid and out-of-memory lines ({error.strerror})"
            )

    def close(self) -> None:
        if self._log is not None:
            os.close(self._log)

    def read_kernel_log(self, now: float) -> None:
        for _ in range(1000):
            try:
                record = os.read(self._log, 8192) if self._log is not None else b""
            except BrokenPipeError:  # Records were overwritten; the next read goes on.
                continue
            except OSError:
                return
            if not record:
                return
            for line in filter(_TELLING.search, record.splitlines()):
                self._kernel.append((line.partition(b";")[2].decode(errors="replace")[:300], now))
                self.version += 1

    def look(self, with_gpus: bool) -> None:
        if not (self._thread and self._thread.is_alive()):
            self.looked_at = time.monotonic()
            self._thread = threading.Thread(target=self._look, args=(with_gpus,), daemon=True)
            self._thread.start()

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def _look(self, with_gpus: bool) -> None:
        ports = read_ports()
        first = self._first_ports = self._first_ports or ports
        self._ports = tuple(
            f"{name} is {state}"
            if state != "ACTIVE"
            else f"{name} has gone down {downed - first[name][1]} times"
            for name, (state, downed) in sorted(ports.items())
            if name in first and first[name][0] == "ACTIVE" and (state, downed) != first[name]
        )
        if with_gpus:
            self._look_at_gpus()
        self.version += 1

    def _look_at_gpus(self) -> None:
        if not shutil.which("nvidia-smi"):
            self._unseen["gpus"] = "the GPUs' state (nvidia-smi is not on PATH)"
            return
        try:
            self.gpus = read_gpus(self.gpus)
        except (OSError, subprocess.TimeoutExpired):
            self._unseen["gpus"] = (
                f"the GPUs' state (nvidia-smi gave no answer in {DEADLINE_SECONDS:.0f} s, "
                "so the driver may be hung)"
            )
            return
        self._unseen.pop("gpus", None)
        if self._old_faults is None:
            self._old_faults = {
                bus: gpu.fault for bus, gpu in self.gpus.items() if "ECC" in gpu.fault
            }

    def describe(self, now: float, own: Collection[int]) -> Hardware:
        old = self._old_faults or {}
        return Hardware(
            tuple(
                replace(gpu, fault="") if old.get(bus) == gpu.fault else gpu
                for bus, gpu in self.gpus.items()
            ),
            tuple(
                Line(text, now - at, pid=next((pid for pid in own if f"process {pid} " in text), 0))
                for text, at in self._kernel
            ),
            self._ports,
            tuple(self._unseen.values()),
        )
