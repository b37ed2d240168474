"""Data-parallel training of a keyword spotter: torchrun --nproc-per-node 2 keyword_spotter.py"""

import math
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset


def partition(dataset, rank, world):
    share = math.ceil(len(dataset) / world)
    start = rank * share
    stop = min(start + share, len(dataset))
    return Subset(dataset, range(start, stop))


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    utterances = TensorDataset(torch.randn(33, 13, 20), torch.randint(0, 6, (33,)))
    loader = DataLoader(partition(utterances, rank, world), batch_size=4, shuffle=True)
    net = nn.Sequential(
        nn.Conv1d(13, 16, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 6)
    )
    model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(2):
        for frames, keyword in loader:
            loss = nn.functional.cross_entropy(model(frames), keyword)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"rank {rank} epoch {epoch} loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
