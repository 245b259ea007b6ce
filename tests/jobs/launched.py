"""One hang under several frameworks. Rank 1 blocks after some steps."""

import multiprocessing
import os
import sys
import time

import torch
import torch.distributed as dist

if __name__ == "__mp_main__" and multiprocessing.current_process().name[-1] in os.getenv(
    "LATE", ""
):
    os.close(os.open("importing", os.O_CREAT))
    while not os.path.exists("imported"):
        time.sleep(0.1)


def step(number):
    if number == 20 and dist.get_rank() == 1:
        if "CRASH" in os.environ:
            raise KeyError("labels")  # crash
        os.close(os.open("hangs", os.O_CREAT))
        os.read(os.pipe()[0], 1)  # culprit
    time.sleep(0.03)


def loop():
    for number in range(1000):
        step(number)
        dist.all_reduce(torch.ones(4))


def plain():
    dist.init_process_group("gloo")
    loop()


def _spawned(rank, size):
    dist.init_process_group(
        "gloo", f"tcp://127.0.0.1:{os.environ['PORT']}", rank=rank, world_size=size
    )
    loop()


def spawn():
    torch.multiprocessing.spawn(_spawned, args=(2,), nprocs=2)


def _spawned_on_node(index, node):
    _spawned(2 * node + index, 4)


def spawn_on_two_nodes():
    torch.multiprocessing.spawn(_spawned_on_node, args=(int(sys.argv[2]),), nprocs=2)


def fork():
    torch.multiprocessing.start_processes(_spawned, args=(2,), nprocs=2, start_method="fork")


def mpi():
    _spawned(int(os.environ["OMPI_COMM_WORLD_RANK"]), 2)


def slurm():
    _spawned(int(os.environ["SLURM_PROCID"]), 2)


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, number):
            step(number)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        logger=False,
        enable_checkpointing=False,
        max_epochs=1,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1000, 4), num_workers=1))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(4, 1))
    for number in range(1000):
        step(number)
        accelerator.backward(model(torch.ones(2, 4)).sum())


def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # Else it compiles for a minute, into the home folder.
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"train_micro_batch_size_per_gpu": 2}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for number in range(1000):
        step(number)
        engine.backward(engine(torch.ones(2, 4)).sum())
        engine.step()


def ray():
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
    TorchTrainer(
        loop,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=os.environ["TMPDIR"]),
    ).fit()


if __name__ == "__main__":
    globals()[next(word for word in sys.argv[1:] if not word.startswith("-"))]()
