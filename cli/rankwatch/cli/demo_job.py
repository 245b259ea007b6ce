"""A small DDP job for `rankwatch demo`. After 150 steps, a DataLoader worker of rank 2 hangs."""

import os
import time

import torch
import torch.distributed as dist


class Shards(torch.utils.data.Dataset):  # type: ignore[misc] # torch is not installed for mypy
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> object:
        if index == 150 and os.environ["RANK"] == "2":
            silent_storage, _ = os.pipe()
            os.read(silent_storage, 1)
        return torch.randn(64, 32)


def train() -> None:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(
        torch.utils.data.DataLoader(Shards(), batch_size=None, num_workers=1)
    ):
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.04)
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    train()
