"""Jobs that hang or crash. A verdict must name each line that ends in `# culprit`."""

import asyncio
import concurrent.futures
import contextlib
import copy
import ctypes
import datetime
import fcntl
import functools
import multiprocessing
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
from training import gpu_stand_in, join, main, shared_path, train


def blocked():
    if join() == 1:
        print("opening shard seventeen", flush=True)
        os.read(os.pipe()[0], 1)  # culprit
    train()


class StuckSamples(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == 15 and os.environ["RANK"] == "0":
            threading.Event().wait()  # stuck sample
        return torch.randn(8)


def _load(**options):
    join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for batch in torch.utils.data.DataLoader(StuckSamples(), num_workers=2, **options):
        model(batch).sum().backward()


def loader():
    _load()


def spawned_loader():
    _load(multiprocessing_context="spawn")


def gil():
    if join() == 1:
        ctypes.PyDLL(None).pause()  # culprit
    train()


def gil_in_thread():
    def decode():
        ctypes.PyDLL(None).pause()  # culprit

    if join() == 1:
        threading.Thread(target=decode, name="decoder").start()
    train()


def runaway_regex():
    if join() == 1:
        re.match(r"(a+)+$", "a" * 64 + "b")  # culprit
    train()


def file_lock():
    rank = join()
    with open(shared_path("cache.lock"), "w") as lock:
        if rank == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        dist.barrier()
        if rank == 1:
            fcntl.flock(lock, fcntl.LOCK_EX)  # culprit
        train()


def prompt():
    if join() == 0:
        input("Overwrite the checkpoint? ")  # culprit
    train()


def silent_service():
    with socket.create_server(("127.0.0.1", 0)) as service:
        if join() == 1:
            socket.create_connection(service.getsockname(), timeout=3600).recv(1)  # culprit
        train()


def dead_file():
    if join() == 1:
        os.mkfifo(shared_path("shard.tar"))
        os.open(shared_path("shard.tar"), os.O_RDONLY)  # culprit
    train()


def stuck_child():
    if join() == 1:
        subprocess.run(["sleep", "3600"])  # culprit
    train()


def _tokenize(number):
    time.sleep(3600 * (number == 3))  # stuck task


def stuck_pool():
    if join() == 1:
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(_tokenize, range(6), chunksize=1)  # culprit
    train()


def stuck_future():
    if join() == 1:
        concurrent.futures.ThreadPoolExecutor(2).submit(_tokenize, 3).result()  # culprit
    train()


def stuck_coroutine():
    async def fetch(shard):
        await asyncio.sleep(3600 * shard)  # culprit

    async def fetch_all():
        await asyncio.gather(fetch(0), fetch(1))

    if join() == 1:
        asyncio.run(fetch_all())
    train()


def deep_in_a_library():
    nested = threading.Event()
    nested.__deepcopy__ = functools.partial(queue.Queue().get, timeout=3600)
    for _ in range(100):
        nested = [nested]
    if join() == 1:
        copy.deepcopy(nested)  # culprit
    train()


def lock_held_by_a_stuck_thread():
    def upload():
        with lock:
            held.set()
            os.read(os.pipe()[0], 1)  # culprit

    lock, held = threading.Lock(), threading.Event()
    if join() == 1:
        threading.Thread(target=upload, name="uploader").start()
        held.wait()
        lock.acquire()  # culprit
    train()


def childs_pipe_is_full():
    if join() == 1:
        subprocess.Popen(["cat", "/dev/zero"], stdout=subprocess.PIPE).wait()  # culprit
    train()


def key_never_set():
    if join() == 1:
        dist.distributed_c10d._get_default_store().get("never")  # culprit
    train()


def queue_beside_telemetry():
    def report_metrics():
        while True:
            sum(range(300_000))
            time.sleep(0.005)

    if join() == 1:
        threading.Thread(target=report_metrics, daemon=True).start()
        queue.Queue().get()  # culprit
    train()


def pipe_beside_a_busy_child():
    if join() == 1:
        subprocess.Popen(["sh", "-c", "while :; do :; done"])
        os.read(os.pipe()[0], 1)  # culprit
    train()


def marker_never_written():
    join()
    while not os.path.exists(shared_path("step-587.done")):
        time.sleep(0.1)  # culprit


def full_stdout():
    if join() == 1:
        while True:
            print("x" * 10_000)  # culprit
    train()


def trains_in_a_thread():
    def work():
        if join() == 1:
            os.read(os.pipe()[0], 1)  # culprit
        train()

    trainer = threading.Thread(target=work)
    trainer.start()
    trainer.join()


def two_culprits():
    rank = join()
    if rank == 0:
        time.sleep(3600)  # culprit
    if rank == 2:
        os.read(os.pipe()[0], 1)  # culprit
    train()


def chain_of_groups():
    rank = join()
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    if rank == 3:
        time.sleep(3600)  # culprit
    dist.all_reduce(torch.ones(4), group=pairs[rank // 2])
    train()


def blocked_behind_irecv():
    rank = join()
    if rank == 2:
        time.sleep(3600)  # culprit
    if rank == 1:
        dist.irecv(torch.ones(4), src=2).wait()
    if rank == 0:
        dist.recv(torch.ones(4), src=1)


def blocked_with_async_op():
    rank = join()
    other = dist.new_group([0, 1])
    if rank == 1:
        work = dist.all_reduce(torch.ones(4), group=other, async_op=True)
        os.read(os.pipe()[0], 1)  # culprit
        work.wait()
    train()


def store_barrier():
    rank = join()
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        time.sleep(3600)  # culprit
    store.wait(["saved"])


def before_joining():
    if os.environ["RANK"] == "1":
        os.read(os.pipe()[0], 1)  # culprit
    join()


def before_joining_again():
    rank = join()
    dist.destroy_process_group()
    if rank == 1:
        os.read(os.pipe()[0], 1)  # culprit
    join(init_method=f"file://{shared_path('store')}", rank=rank, world_size=2)


def stopped():
    if join() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)  # culprit
    train()


def never_exits():
    def upload():
        queue.Queue().get()  # culprit

    if join() == 1:
        threading.Thread(target=upload, name="uploader").start()
    dist.destroy_process_group()


def other_op():
    if join() == 0:
        dist.all_reduce(torch.ones(1))  # culprit
    dist.barrier()


def extra_barrier():
    if join() == 0:
        dist.barrier()  # origin
    dist.barrier()
    train()


def other_size():
    rank = join()
    dist.all_reduce(torch.ones(4 if rank else 4000))
    train()


def group_order():
    rank = join()
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    dist.all_reduce(torch.ones(4), group=groups[rank])  # culprit


def send_cycle():
    dist.send(torch.ones(4), dst=(join() + 1) % 3)  # culprit


def irecv_cycle():
    dist.irecv(torch.ones(4), src=1 - join()).wait()  # culprit


def new_group_on_one_rank():
    if join() == 0:
        dist.new_group([0, 1])  # culprit
    train()


def different_roots():
    dist.broadcast(torch.ones(4), src=1 - join())  # culprit


def raises():
    if join() == 1:
        print("loss is nan at step 11", flush=True)
        raise FloatingPointError("the loss is not finite")  # culprit
    train()


def raises_and_cleans_up():
    try:
        if join() == 1:
            raise KeyError("labels")  # culprit
        train()
    finally:
        dist.destroy_process_group()


def all_raise():
    join()
    raise ValueError("bad config")  # culprit


def segfault():
    if join() == 1:
        ctypes.string_at(0)
    train()


def aborts():
    if join() == 1:
        os.abort()
    train()


def raises_into_a_barrier():
    try:
        if join() == 1:
            raise KeyError("labels")  # culprit
        train()
    finally:
        dist.barrier()  # culprit


def raises_after_a_caught_exit():
    with contextlib.suppress(SystemExit):
        sys.exit(2)
    if join() == 1:
        raise KeyError("labels")  # culprit
    train()


def ends_without_joining():
    if os.environ["RANK"] != "1":
        join()


def hard_exit():
    if join() == 1:
        os._exit(3)  # culprit
    train()


def fewer_batches():
    train(20 if join() else 5)


def leaves_group_early():
    if join() == 1:
        dist.destroy_process_group()
        time.sleep(3600)
    train()


def straggler():
    rank = join()
    while True:
        if rank == 1:
            time.sleep(0.1)  # culprit
        train(1)


def long_pause():
    if join() == 1:
        time.sleep(float(sys.argv[2]))
    train(80)


def crashes_once():
    if join() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise RuntimeError("once")
    train(120)


def leaks():
    if join() == 1:
        os.environ["DOTENV_TOKEN"] = os.environ["TO_LOAD"]
        print("logged in with", os.environ["TO_PRINT"], os.environ["DOTENV_TOKEN"], flush=True)
        raise PermissionError(f"{os.environ['NCCL_PROXY']} refuses")
    train()


def dumps_after_timeout():
    rank = join()
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    dist.all_reduce(torch.ones(4), group=group)
    if rank != 1:
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(4), group=group)
    while rank == 1 and not os.path.exists(shared_path("trace_0")):
        time.sleep(0.1)
    with open(shared_path(f"trace_{rank}"), "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace(True, False, False))


def interrupted():
    if join() == 1:
        signal.raise_signal(signal.SIGINT)  # culprit
    train()


def gives_up_though_preemptible():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    rank = join()
    train(60)
    if rank == 1:
        sys.exit(1)  # culprit
    train()


def replays_graphs():
    """No counter moves, and all time passes in one C call, which lasts while a file is locked."""
    join(gpu_stand_in())
    synchronize, usleep = fcntl.flock, ctypes.CDLL(None).usleep
    with open(shared_path("gpu"), "a") as gpu:
        while not os.path.exists(shared_path("end")):
            synchronize(gpu, fcntl.LOCK_SH | usleep(300_000))  # in the graph
            fcntl.flock(gpu, fcntl.LOCK_UN)


def on_cue():
    """Trains until a file says what to do."""
    rank = join()
    while True:
        train(5)
        cue = torch.tensor(
            [os.path.exists(shared_path(name)) for name in ("hang", "crash", "end")]
        ).int()
        dist.all_reduce(cue)
        while rank == 1 and cue[0] and os.path.exists(shared_path("hang")):
            time.sleep(0.2)  # culprit
        if rank == 1 and cue[1]:
            raise RuntimeError("on cue")
        if cue[2]:
            return


if __name__ == "__main__":
    main(globals())
