"""Jobs that pause for longer than --stall-after, for good reasons."""

import atexit
import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist
from training import compute, join, main, shared_path, train

PAUSE_SECONDS = float(os.environ.get("PAUSE_SECONDS", 6))


def _trickle(write):
    for _ in range(int(PAUSE_SECONDS * 4)):
        write(bytes(1 << 19))
        time.sleep(0.25)


def checkpoint():
    with tempfile.TemporaryFile(buffering=0) as file:
        _trickle(file.write)


def evaluation():
    compute(PAUSE_SECONDS)


def compilers():
    """Many short children, as ninja starts them."""
    end = time.monotonic() + PAUSE_SECONDS
    while time.monotonic() < end:
        subprocess.run([sys.executable, "-S", "-c", "sum(range(3_000_000))"], check=True)


def upload():
    def drain(listener):
        with listener.accept()[0] as connection:
            while connection.recv(1 << 20):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drain, args=(listener,), daemon=True).start()
        with socket.create_connection(listener.getsockname()) as connection:
            _trickle(connection.sendall)


def checkpoint_in_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(checkpoint).result()


def awaited_metrics():
    """Named like telemetry, but the main thread waits for it."""

    def compute_metrics():
        compute(PAUSE_SECONDS)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(compute_metrics).result()


def polled_child():
    spin = f"import time\nend = time.time() + {PAUSE_SECONDS}\nwhile time.time() < end: pass"
    child = subprocess.Popen([sys.executable, "-c", spin])
    while child.poll() is None:
        time.sleep(0.5)


class SlowSamples(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        compute(PAUSE_SECONDS)
        return index


def slow_sample():
    list(torch.utils.data.DataLoader(SlowSamples(), num_workers=1))


def _on_one_rank(pause):
    def program():
        if dist.get_rank() == 0:
            pause()
        dist.barrier()

    return program


def marker_file():
    """One rank polls for what another prepares, and a third is already at the barrier."""
    marker = shared_path("prepared")
    if dist.get_rank() == 0:
        compute(PAUSE_SECONDS)
        open(marker, "w").close()
    while dist.get_rank() == 1 and not os.path.exists(marker):
        time.sleep(0.2)
    dist.barrier()
    if dist.get_rank() == 0:
        os.remove(marker)
    dist.barrier()


def graph_replay():
    """All ranks work, and no counter moves."""
    compute(PAUSE_SECONDS)


def overlapped_ops():
    groups = [dist.new_group(), dist.new_group()]
    first = dist.get_rank() % 2
    works = [dist.all_reduce(torch.ones(4), group=groups[first], async_op=True)]
    compute(PAUSE_SECONDS)
    works.append(dist.all_reduce(torch.ones(4), group=groups[1 - first], async_op=True))
    for work in works:
        work.wait()


def uneven_pipeline():
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    for _ in range(int(PAUSE_SECONDS / 0.1)):
        if rank > 0:
            dist.recv(torch.ones(4), src=rank - 1)
        time.sleep(0.08 if rank == 1 else 0.01)
        if rank < last:
            dist.isend(torch.ones(4), dst=rank + 1).wait()
        dist.all_reduce(torch.ones(1))


def early_joiner():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    with model.join():
        for _ in range(int(PAUSE_SECONDS / 0.05) if dist.get_rank() == 0 else 3):
            model(torch.ones(2, 4)).sum().backward()
            time.sleep(0.05)


PAUSES = {
    pause.__name__: _on_one_rank(pause)
    for pause in (
        checkpoint,
        evaluation,
        compilers,
        upload,
        checkpoint_in_thread,
        awaited_metrics,
        polled_child,
        slow_sample,
    )
}
PAUSES.update(
    (p.__name__, p)
    for p in (marker_file, graph_replay, overlapped_ops, uneven_pipeline, early_joiner)
)


def pauses():
    """Each pause that the command line names, with training between them."""
    join()
    for name in sys.argv[2:]:
        PAUSES[name]()
        train(int(PAUSE_SECONDS * 4))
    dist.destroy_process_group()


def slow_start():
    if os.environ["RANK"] == "1":
        compute(PAUSE_SECONDS)
    join()


def joins_again():
    """Rank 0 is late: first before it leaves the old group, and then after."""
    rank = join()
    for index, (before, after) in enumerate([(PAUSE_SECONDS, 0), (0, PAUSE_SECONDS)]):
        compute(before * (rank == 0))
        dist.destroy_process_group()
        compute(after * (rank == 0))
        join(init_method=f"file://{shared_path(f'store-{index}')}", rank=rank, world_size=2)


def catches_an_exit():
    """As around argparse. A slow exit lets the probe's word count before the real code is known."""
    join()
    with contextlib.suppress(SystemExit):
        sys.exit(2)
    atexit.register(compute, 3)
    train()


def spare_rank():
    """It waits at a barrier while the others, which mostly sleep, work in a group of their own."""
    rank, pair = join(), dist.new_group([0, 1])
    for _ in range(int(2 * PAUSE_SECONDS / 0.05) * (rank < 2)):
        dist.all_reduce(torch.ones(2), group=pair)
        time.sleep(0.05)
    dist.barrier()


def generators():
    """Stacks that change, and break off, while the probe walks them."""

    def nested(depth):
        yield from nested(depth - 1) if depth else range(3)

    join()
    sys.setswitchinterval(1e-6)
    end = time.monotonic() + PAUSE_SECONDS
    while dist.get_rank() == 0 and time.monotonic() < end:
        sum(nested(200))
    train()


def debugger():
    if join() == 1:
        breakpoint()
    train()


def preemptible():
    def save_and_leave(*_):
        time.sleep(0.5 * dist.get_rank())
        sys.exit(1)

    signal.signal(signal.SIGTERM, save_and_leave)
    join()
    train(100_000)


def preempted_by_exception():
    class Handler:
        def __call__(self, *_):
            raise InterruptedError("preempted")

    signal.signal(signal.SIGTERM, Handler())
    join()
    train(100_000)


def preempted_by_flag():
    """The ranks agree on when to stop, and rank 0 takes its time to save."""
    flag = torch.zeros(1)
    signal.signal(signal.SIGTERM, lambda *_: flag.fill_(1))
    rank, agreed = join(), torch.zeros(1)
    while not agreed:
        train(2)
        dist.all_reduce(agreed.copy_(flag))
    compute(3 * (rank == 0))
    sys.exit(3)


if __name__ == "__main__":
    main(globals())
