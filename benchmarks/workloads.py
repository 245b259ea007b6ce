"""The jobs that the benchmarks watch."""

import os
import sys
import time

import torch
import torch.distributed as dist


def fault():
    """Train for a while, note the time, and fail in the way that the command line names."""
    dist.init_process_group("gloo")
    rank, kind = dist.get_rank(), sys.argv[2]
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    beat = lambda: None  # noqa: E731 - replaced below
    if "ft" in sys.argv:
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        client = RankMonitorClient()
        client.init_workload_monitoring()
        beat = client.send_heartbeat
    for _ in range(60):
        dist.all_reduce(torch.ones(8))
        beat()
        time.sleep(0.03)
    if rank == 1:
        with open("fault", "w") as mark:
            mark.write(repr(time.time()))
        if kind == "crash":
            raise ValueError("the loss is not finite")
        if kind == "mismatch":
            dist.all_reduce(torch.ones(1))
        if kind == "idle":
            time.sleep(3600)
    if kind == "deadlock" and rank < 2:
        dist.all_reduce(torch.ones(1), group=groups[rank])
    dist.barrier()


def tiny_collectives():
    """Prints an op's wall time in microseconds, and the share of a core of other threads."""
    dist.init_process_group("gloo")
    tensor, ops = torch.ones(1), 0
    for _ in range(3000):
        dist.all_reduce(tensor)
    before, began = _foreign_cpu(), time.perf_counter()
    while (seconds := time.perf_counter() - began) < 4:
        for _ in range(500):
            dist.all_reduce(tensor)
        ops += 500
    print("result", 1e6 * seconds / ops, (_foreign_cpu() - before) / seconds)


def _foreign_cpu():
    """CPU seconds of the threads that are neither the main one nor torch's."""
    total = 0
    for tid in os.listdir("/proc/self/task"):
        with (
            open(f"/proc/self/task/{tid}/comm") as name,
            open(f"/proc/self/task/{tid}/schedstat") as times,
        ):
            if int(tid) != os.getpid() and not name.read().startswith(("pt_", "gloo")):
                total += int(times.read().split()[0]) / 1e9
    return total


def with_workers():
    dist.init_process_group("gloo")
    for step, _ in enumerate(torch.utils.data.DataLoader(range(10**7), num_workers=2)):
        dist.all_reduce(torch.ones(8))
        time.sleep(0.2)
        if dist.get_rank() == 0:
            print("step", step, flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
