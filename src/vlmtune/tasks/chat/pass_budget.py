"""How much goes into one forward pass, and how many blocks are recomputed. Neither changes a gradient."""

from collections.abc import Sequence

from vlmtune.families.spec import Family
from vlmtune.tasks.base import Task
from vlmtune.tuning.blocks import Recomputation
from vlmtune.tuning.device import free_memory

# Beyond these, matrix products run no faster and only memory grows.
MOST_TOKENS = {"cpu": 640, "mps": 2048, "cuda": 8192}
# Passes are made smaller before anything is recomputed, but not so small that a GPU idles.
FEWEST_TOKENS = {"cpu": 256, "mps": 512, "cuda": 2048}
# However long a row is, its pass has room for the ends of other rows that share its prefix.
MOST_ROOM_FOR_SHARING = 512
USABLE_MEMORY = 0.8
# Each trained float32 weight gets a gradient and AdamW's two moments.
BYTES_A_TRAINED_WEIGHT = 12


class PassBudget:
    def __init__(
        self,
        task: Task,
        family: Family,
        lengths: Sequence[int],
        packed: bool,
        pretend: tuple[str, float] | None = None,
    ) -> None:
        """`pretend` is a kind of device and its free bytes, for an estimate made on another machine."""
        settings = task.settings
        device, free = pretend or (task.device.type, free_memory(task.device))
        self.packed, self.longest = packed, max(lengths)
        self.rows = settings.per_device_train_batch_size
        shared = self.longest + min(self.longest // 2, MOST_ROOM_FOR_SHARING)
        usual = max(shared, min(MOST_TOKENS[device], self.rows * self.longest))
        self.tokens = settings.max_tokens_per_pass or usual
        self.may_recompute = settings.gradient_checkpointing == "auto"
        self.recomputation = Recomputation(task.model, family)
        if settings.gradient_checkpointing is True:
            self.recomputation.set(len(self.recomputation.language))
        elif self.may_recompute:
            trained = sum(weight.numel() for weight in task.trained_parameters().values())
            room = free * USABLE_MEMORY - trained * BYTES_A_TRAINED_WEIGHT
            fewest = max(shared, FEWEST_TOKENS[device])
            while True:
                self.recomputation.fit(self.largest_pass, task.dtype, room)
                if not (self.recomputation.count and packed and self.tokens >= 2 * fewest):
                    break
                self.tokens //= 2

    @property
    def largest_pass(self) -> int:
        return max(self.tokens, self.longest) if self.packed else self.rows * self.longest

    def shrink(self) -> bool:
        if self.packed and self.tokens > self.longest:
            self.tokens = max(self.tokens // 2, self.longest)
            return True
        if not self.packed and self.rows > 1:
            self.rows //= 2
            return True
        if self.may_recompute and self.recomputation.increase():
            return True
        # Short rows can still weigh more together than the longest alone, through their media or their logits.
        several_rows, self.tokens = self.packed and self.tokens > 1, 1
        return several_rows
