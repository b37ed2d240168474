"""FSDP2: each of the language model's blocks is a unit, and the other trained weights are the root's."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from vlmtune.engine.backend import Result
from vlmtune.engine.optimizer import build_optimizer
from vlmtune.engine.parallel.lockstep import Lockstep
from vlmtune.engine.parallel.shell import Shell
from vlmtune.engine.state import Piece


class Fsdp(Lockstep):
    root: Any

    def shard(self, weights: dict[str, torch.nn.Parameter]) -> dict[str, torch.Tensor]:
        task = self.task
        options: dict[str, Any] = {"mesh": init_device_mesh(task.device.type, (self.world.ranks,))}
        if task.settings.offload_optimizer:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=task.device.type == "cuda")
        # Fully tuned blocks are stored in float32, and travel in the precision that they compute in.
        travelling = task.dtype if task.settings.language_tuning == "full" else None
        precision = MixedPrecisionPolicy(travelling, torch.float32, cast_forward_inputs=False)
        for block in self.blocks:
            task.read_block(block)
            originals = list(block.parameters())
            fully_shard(block, mp_policy=precision, **options)
            for weight in originals:  # FSDP has made new ones, but these are still referred to
                weight.data = weight.new_empty(0)
        frozen = {w for w in task.module.parameters() if not (w.requires_grad or isinstance(w, DTensor))}
        self.root = fully_shard(Shell([task.module]), ignored_params=frozen, **options)
        self.root.set_reduce_scatter_unused_params(True)
        # transformers' `generate` would see this mark, and start collective calls of its own.
        task.model._is_fsdp_managed_module = False
        self.together(lambda: None)  # FSDP settles where the shards lie in its first forward pass

        self.sharded: dict[str, Any] = task.trained_parameters()
        with torch.no_grad():
            local = {name: cast(DTensor, weight).to_local().detach() for name, weight in self.sharded.items()}
        self.optimizer = build_optimizer(task, local)
        return local

    def gated(self) -> Sequence[torch.Tensor]:
        return ()

    def together(self, work: Callable[[], Result]) -> Result:
        result = super().together(work)
        self.root.reshard()
        return result

    def step_norm(self, scale: float) -> torch.Tensor:
        for name, weight in self.sharded.items():
            self.trained[name].grad = None if weight.grad is None else weight.grad.to_local()
        return torch.tensor(self.world.gather(self.gradient_norm(scale).item())).norm()

    def discard_gradients(self) -> None:
        super().discard_gradients()
        for weight in self.sharded.values():
            weight.grad = None

    def pieces(self) -> list[Piece]:
        """A weight is cut along its first axis, as `torch.chunk` cuts."""
        pieces = []
        for name, local in self.trained.items():
            rows = -(-self.shapes[name][0] // self.world.ranks)
            start = self.world.rank * rows * local.shape[1:].numel()
            pieces.append(Piece(name, self.shapes[name], start, local.numel(), name, 0))
        return pieces

    def whole(self, weight: torch.Tensor) -> torch.Tensor:
        if isinstance(weight, DTensor):
            return cast(DTensor, weight.detach().to(self.task.device)).full_tensor()
        return weight.detach()
