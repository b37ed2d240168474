"""The weights of a language model, with or without a tower, as an engine handles them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlmtune.families.experts import take_balance_weight
from vlmtune.families.spec import Tensors
from vlmtune.packing.attention import AttentionSwitch
from vlmtune.packing.scan import pack_mixers
from vlmtune.packing.tower_attention import tower_attention
from vlmtune.settings.schema import Settings
from vlmtune.tuning import parts
from vlmtune.tuning.blocks import blocks_of
from vlmtune.tuning.compiling import compile_blocks
from vlmtune.tuning.device import to_device
from vlmtune.tuning.lean_gate import use_lean_gates
from vlmtune.tuning.lean_linear import use_lean_linears
from vlmtune.tuning.lean_norm import use_lean_norms
from vlmtune.tuning.model import Model
from vlmtune.tuning.serving import Record, save_generation_config
from vlmtune.tuning.sharding import shard_units
from vlmtune.tuning.tuned_model import TunedModel
from vlmtune.vlm.preprocessor import Preprocessor


def _contiguous_input(block: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Patch embeddings come transposed. Residual sums would keep them so, and each norm would copy them."""
    return (inputs[0].contiguous(), *inputs[1:]) if inputs else None


class LanguageModel(Model):
    network: Any

    def __init__(
        self,
        tuned: TunedModel,
        preprocessor: Preprocessor,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(tuned.model, tuned.saved_names, settings, device, dtype)
        self.tuned, self.preprocessor, self.family = tuned, preprocessor, tuned.family
        self.is_tuned = bool(self.trained_parameters())
        if settings.fast and settings.parallel != "zero3":
            # Lean layers round otherwise, and inference in half precision is to equal stock transformers'.
            if self.is_tuned or dtype == torch.float32:
                use_lean_linears(self.network, device, dtype)
            if self.is_tuned:
                use_lean_norms(self.network)
                use_lean_gates(self.network)
        trains_here = self.is_tuned and not settings.gpu_memory
        tower = tower_attention(self.family, device, dtype if trains_here else torch.float32)
        self.attention = AttentionSwitch(self.network, tower)
        self.balance_weight = take_balance_weight(self.network.config)
        pack_mixers(self.network)
        self.blocks = blocks_of(self.network, self.family, "language")
        self.tower_blocks = blocks_of(self.network, self.family, "vision")
        for block in self.tower_blocks[:1]:
            block.register_forward_pre_hook(_contiguous_input)
        self.train(False)

    def part_of(self, parameter: str) -> str | None:
        return parts.part_of(self.family, parameter)

    def shard_units(self) -> list[torch.nn.Module]:
        return shard_units(self.network, self.family)

    def materialize(self, unit: torch.nn.Module) -> None:
        assert self.tuned.deferred is not None
        self.tuned.deferred.read(unit)

    def compile(self) -> None:
        # The last block's feed-forward part is narrowed anew for each micro-batch.
        compile_blocks(self.blocks[:-1], self.dtype)

    def idle_forward(self) -> torch.Tensor:
        ids = np.full(2, self.preprocessor.stop_token)
        inputs = {"input_ids": torch.from_numpy(ids)[None], "attention_mask": torch.ones(1, 2).long()}
        if (spans := self.family.bidirectional_spans(self.network.config, ids, [range(1, 2)])) is not None:
            inputs |= self.family.span_arguments(torch.from_numpy(spans).long()[None])
        inputs |= self.family.text_arguments(inputs["input_ids"])
        self.attention.use_packed(False)
        with self.autocast():
            return self.network(**to_device(inputs, self.device), use_cache=False).logits.float().mean()

    def train(self, mode: bool) -> None:
        parts.set_training_mode(self.network, self.family, self.settings, mode)

    def autocast(self) -> torch.autocast:
        # Only training holds weights of two precisions. Without autocast, inference equals stock transformers'.
        return super().autocast() if self.is_tuned else torch.autocast(self.device.type, enabled=False)

    def save(self, folder: Path, tensors: Tensors, record: Record) -> None:
        self.tuned.save(folder, tensors, record.base)
        save_generation_config(self.network, self.preprocessor.end_tokens(self.network), folder)
        record.with_frames(self.preprocessor.processor, self.family).save_pretrained(folder)
        record.complete(folder)
