"""One step's gradients: tried again when memory or float16's range runs out, and refused if not finite."""

import gc
import math
from dataclasses import dataclass

import torch

from vlmtune.console import notice
from vlmtune.engine.backend import Backend
from vlmtune.engine.feed import Feed
from vlmtune.tasks.base import Step
from vlmtune.tuning.device import is_out_of_memory

FIRST_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 500


class NonFinite(ArithmeticError):
    """Its text says which: the loss or a gradient."""


@dataclass
class LossScale:
    """Lifts float16 gradients out of the range where they would vanish. It stays 1 for other dtypes."""

    value: float
    good_steps: int = 0

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "LossScale":
        return cls(FIRST_SCALE if dtype == torch.float16 else 1.0)

    def lower(self) -> bool:
        if self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def record_success(self, dtype: torch.dtype) -> None:
        self.good_steps += 1
        if dtype == torch.float16 and self.good_steps >= STEPS_BEFORE_DOUBLING:
            self.value, self.good_steps = self.value * 2, 0


def compute_gradients(backend: Backend, feed: Feed, step: Step, scale: LossScale) -> tuple[float, float]:
    """The step's loss and gradient norm. The gradients are left multiplied by `scale.value`."""
    task = backend.task
    while True:
        backend.discard_gradients()
        # Seeded by the step, dropout is the same after a resume with no generator state to save.
        torch.manual_seed((task.settings.seed + 1_000_003 * step.number + 7919 * backend.rank) % 2**63)
        try:
            losses = [backend.backward(batch, scale.value) for batch in feed.batches(step)]
        except Exception as error:
            if not (is_out_of_memory(error) and task.use_less_memory()):
                raise
            losses = []
        if not losses:
            notice(f"Step {step.number} ran out of memory. Trying it again in smaller pieces.")
            gc.collect()
            continue
        loss, norm = torch.stack(
            [torch.stack(losses).sum().float(), backend.gradient_norm(scale.value)]
        ).tolist()
        if math.isfinite(loss) and math.isfinite(norm):
            return loss, norm
        if not (math.isfinite(loss) and scale.lower()):
            raise NonFinite("a gradient is not finite" if math.isfinite(loss) else f"the loss is {loss}")
