"""What the test jobs share.

They know nothing of rankwatch, and run on Python 3.8 and torch 1.12.
"""

import atexit
import ctypes
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

if os.environ.get("UNDUMPABLE"):
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)


@atexit.register
def _let_gloo_finish():
    """Its threads take the GIL to free an op's tensors, and abort a Python that is finalising."""
    busy = True
    while busy:
        time.sleep(0.005)
        threads = (_read(path) for path in Path("/proc/self/task").glob("*/stat"))
        busy = any("gloo" in thread and ") R " in thread for thread in threads)


def _read(path):
    try:
        return path.read_text()
    except OSError:  # That thread has just ended.
        return ""


def gpu_stand_in():
    """gloo under another name, which the diagnosis takes for a GPU's back end."""
    dist.Backend.register_backend("standin", dist.ProcessGroupGloo, devices=["cpu"])
    return "standin"


def join(backend="gloo", **options):
    dist.init_process_group(backend, **options)
    train(10)
    return dist.get_rank()


def train(steps=10):
    for _ in range(steps):
        dist.all_reduce(torch.ones(8))
        time.sleep(0.03)


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.randn(48, 48) @ torch.randn(48, 48)


def shared_path(name):
    return os.path.join(os.environ["TMPDIR"], name)


def main(programs):
    programs[sys.argv[1]]()
