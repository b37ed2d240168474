"""One forward pass, from a batch to its share of the step's loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from vlmtune.families.spec import Family
from vlmtune.packing.attention import AttentionSwitch
from vlmtune.packing.loss import summed_cross_entropy
from vlmtune.tasks.chat.batches import Batch
from vlmtune.tasks.chat.tower import Tower
from vlmtune.tuning.blocks import blocks_of, ending_at, standing_in
from vlmtune.tuning.device import moved, to_device


class ChatLoss(torch.nn.Module):
    def __init__(
        self, model: Any, family: Family, tower: Tower, autocast: Callable[[], torch.autocast]
    ) -> None:
        super().__init__()
        self.model, self.family, self.tower, self.autocast = model, family, tower, autocast
        self.attention = AttentionSwitch(model)
        self.blocks = blocks_of(model, family, "language")

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """What the model's `forward` or `generate` takes for this batch. Runs the tower if need be."""
        self.attention.use_packed(batch.layout is not None)
        inputs = to_device(batch.inputs, self.tower.device)
        if batch.media is None:
            pixels = {name: value for name, value in inputs.items() if "pixel" in name}
            return inputs | to_device(pixels, self.tower.device, self.model.base_model.dtype)
        ids = inputs.pop("input_ids")
        return inputs | self.family.feature_arguments(self.model, ids, self.tower.see(batch.media))

    def forward(self, batch: Batch) -> torch.Tensor:
        self.tower.work.update(batch.work)
        with self.autocast():
            inputs = self.arguments(batch) | {"use_cache": False}
            targets, labels = (moved(each, self.tower.device) for each in (batch.targets, batch.labels))
            if batch.padded:
                logits = self.model(**inputs).logits.flatten(0, 1)[targets]
                return cross_entropy(logits.float(), labels, reduction="sum") * batch.weight
            inputs |= {"pack_layout": batch.layout} if batch.layout else {}
            with ending_at(moved(batch.targets.unique(), self.tower.device), self.blocks):
                return self._supervised_loss(inputs | {"logits_to_keep": targets}, labels) * batch.weight

    def _supervised_loss(self, inputs: dict[str, Any], labels: torch.Tensor) -> torch.Tensor:
        head = self.model.get_output_embeddings()
        if not (self.family.speedups.chunked_loss and type(head) is torch.nn.Linear):
            return cross_entropy(self.model(**inputs).logits[0].float(), labels, reduction="sum")

        # Inside the head's own call, where a sharding engine has gathered its weight.
        def loss_in_place_of_logits(hidden: torch.Tensor) -> torch.Tensor:
            return summed_cross_entropy(hidden[0], head, labels).view(1, 1, 1)

        with standing_in({head: loss_in_place_of_logits}):
            return self.model(**inputs).logits.sum()
