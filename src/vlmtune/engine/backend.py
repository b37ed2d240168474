"""Gradients, updates and their state in one process. The parallel engines override this."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from vlmtune.engine.optimizer import build_optimizer
from vlmtune.tasks.base import Task

STATE_FILE = "training_state.pt"


class Backend:
    rank, ranks = 0, 1

    def __init__(self, task: Task) -> None:
        self.task = task
        self.trained = task.trained_parameters()
        self.optimizer = build_optimizer(task) if self.trained else None
        decay = task.settings.ema_decay
        self.average = (
            {name: weight.detach().clone() for name, weight in self.trained.items()} if decay else {}
        )

    def own_rows(self, examples: Sequence[Any]) -> Sequence[Any]:
        return examples

    def backward(self, batch: Any, scale: float) -> torch.Tensor:
        """Add the batch's gradients, times `scale`, to the step's. Returns its share of the loss."""
        loss = self.task.module(batch)
        if loss.requires_grad:  # not so for a text-only pass when only vision parts train
            (loss * scale).backward()
        return loss.detach()

    def gradient_norm(self, scale: float) -> torch.Tensor:
        for weight in self.trained.values():
            # An unused weight takes a step on a zero gradient, as it must under a sharding engine.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return (
            torch.nn.utils.get_total_norm([w.grad for w in self.trained.values() if w.grad is not None])
            / scale
        )

    def update(self, rate_share: float, gradient_factor: float) -> float:
        """Multiply the gradients by `gradient_factor`, and step. Returns the first group's rate."""
        assert self.optimizer is not None
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_share
        with torch.no_grad():
            for weight in self.trained.values() if gradient_factor != 1 else ():
                assert weight.grad is not None
                weight.grad.mul_(gradient_factor)
            self.optimizer.step()
            for name, average in self.average.items():
                average.lerp_(self.trained[name], 1 - (self.task.settings.ema_decay or 0))
        self.discard_gradients()
        return self.optimizer.param_groups[0]["lr"]

    def discard_gradients(self) -> None:
        for weight in self.trained.values():
            weight.grad = None

    @torch.no_grad()
    def adopt_average(self) -> None:
        for name, average in self.average.items():
            self.trained[name].copy_(average)

    def save_model(self, folder: Path) -> None:
        state = self.task.model.state_dict()
        self.task.save(folder, {name: state[name] for name in self.task.saved_names})

    def save_state(self, folder: Path) -> None:
        assert self.optimizer is not None
        weights = {name: weight.detach() for name, weight in self.trained.items()}
        state = {
            "weights": weights,
            "average": self.average,
            "optimizer": self.optimizer.state_dict()["state"],
        }
        with (folder / STATE_FILE).open("wb") as file:
            torch.save(state, file)

    @torch.no_grad()
    def load_state(self, folder: Path) -> None:
        assert self.optimizer is not None
        state = torch.load(folder / STATE_FILE, map_location="cpu", weights_only=True)
        for name, weight in self.trained.items():
            weight.copy_(state["weights"][name])
        for name, average in self.average.items():
            average.copy_(state["average"][name])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
