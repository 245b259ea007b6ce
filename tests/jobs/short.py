"""Short jobs of one rank, whose output and exit code are the same on every run."""

import gc
import os
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
from training import main, train


def _begin():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    total = torch.ones(8)
    dist.all_reduce(total)
    print("sum", int(total.sum()), flush=True)
    train(8)


def ends():
    _begin()


def raises():
    _begin()
    raise ValueError("as planned")


def exits():
    _begin()
    sys.exit("given up")


def forks():
    _begin()
    for code in range(5):
        if (pid := os.fork()) == 0:
            os._exit(code)
        print(os.waitpid(pid, 0)[1])
        train(2)


def forks_from_a_thread():
    def child():
        if (pid := os.fork()) == 0:
            time.sleep(0.5)
            os._exit(3)
        statuses.append(os.waitpid(pid, 0)[1])

    statuses, thread = [], threading.Thread(target=child)
    thread.start()
    thread.join()
    _begin()
    print(statuses)


def loads():
    _begin()
    for _ in range(3):
        print(
            sum(
                int(batch.sum())
                for batch in torch.utils.data.DataLoader(range(50), 10, num_workers=2)
            )
        )


def compiles():
    _begin()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(values):
        values = values * 2
        dist.all_reduce(values)
        return values + 1

    print(step(torch.ones(2)).tolist())


def starts_again():
    for _ in range(3):
        _begin()
        dist.destroy_process_group()


def frees_its_tensors():
    """Large jobs switch the garbage collector off, so a cycle with a frame in it is a leak."""

    def step(seconds):
        activations = torch.ones(8)
        kept.add(activations)
        dist.all_reduce(activations)
        time.sleep(seconds)

    kept = weakref.WeakSet()
    gc.disable()
    _begin()
    for seconds in [0.05] * 20 + [3]:
        step(seconds)
    deadline = time.monotonic() + 5
    while kept and time.monotonic() < deadline:
        train(1)
    print("still alive:", len(kept))


def counts_dumps():
    native, dumps = torch._C._distributed_c10d, []
    dump = native._dump_fr_trace
    native._dump_fr_trace = lambda *arguments: dumps.append(1) or dump(*arguments)
    _begin()
    for step in range(8):  # Long steps are usual after the third.
        if step == 4:
            dumps.clear()
        time.sleep(1.5)
        train(1)
    print("steady:", len(dumps))
    time.sleep(6)
    print("paused:", bool(dumps))


if __name__ == "__main__":
    main(globals())
