"""torch's DistributedDataParallel. Each rank runs its passes alone, and the gradients meet once a step."""

from functools import partial

import torch
from torch.nn.parallel import DistributedDataParallel

from vlmtune.engine.backend import Backend
from vlmtune.engine.parallel.shell import Shell, gate
from vlmtune.engine.parallel.world import World
from vlmtune.tasks.base import Task


class Ddp(Backend):
    def __init__(self, task: Task, world: World) -> None:
        shell = Shell(weights=task.trained_parameters().values())
        self.wrapped = DistributedDataParallel(shell, gradient_as_bucket_view=True)
        super().__init__(task, world)

    def step_norm(self, scale: float) -> torch.Tensor:
        # DDP reduces only in a pass that goes through it. This empty one is the same on every rank.
        self.wrapped(partial(gate, self.trained.values(), self.task.device)).backward()
        return self.gradient_norm(scale)

    def discard_gradients(self) -> None:
        for weight in self.trained.values():
            if weight.grad is not None:
                weight.grad.zero_()  # it lies in one of DDP's buckets, and a new one would double the memory
