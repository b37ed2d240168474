"""Strands to the tensors of one forward pass: packed with no padding, or padded by the stock processor."""

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from vlmtune.families.spec import TOKEN_INPUTS, Family
from vlmtune.findings import RunError
from vlmtune.packing.layout import PackLayout, number_spans
from vlmtune.packing.tree import grow_tree
from vlmtune.tasks.chat.encoding import Encoder
from vlmtune.tasks.chat.media_inputs import video_arguments
from vlmtune.tasks.chat.strands import IGNORED, Medium, Strand
from vlmtune.tasks.chat.tower import Fetched, Tower
from vlmtune.tuning.loading import tokenizer_of

# Gives other pixels than a medium's own, or None to leave them.
Repaint = Callable[[Medium], Any]


@dataclass
class Batch:
    """`labels[i]` is to be predicted at `targets[i]`, counted through the flattened rows, in strand order."""

    inputs: dict[str, Any]
    targets: torch.Tensor
    labels: torch.Tensor
    # Media that go through `Tower`; None when `inputs` holds the processor's own pixels.
    media: list[Fetched] | None
    layout: PackLayout | None = None
    padded: bool = False
    weight: float = 1.0
    work: dict[str, int] = field(default_factory=dict)


def _unique_key(content: bytes) -> int:
    return -1 - (xxhash.xxh3_64_intdigest(content) >> 1)


class Collator:
    def __init__(self, model: Any, family: Family, encoder: Encoder, tower: Tower) -> None:
        self.model, self.family, self.encoder, self.tower = model, family, encoder, tower
        self.padding_lock = threading.Lock()
        self.for_cpu = tower.device.type == "cpu"

    def spans(self, strand: Strand, ids: np.ndarray) -> np.ndarray | None:
        answers = [range(answer.start, answer.stop) for answer in strand.answers or strand.answered]
        if strand.whole_loss:  # no token may see the one that it is to predict
            answers = [range(len(ids))]
        return self.family.two_way_spans(self.model.config, ids, answers)

    def needed(self, strand: Strand) -> int:
        """Where the model's arithmetic depends on a row's length, the row is run to its end."""
        return strand.length if self.family.pass_kind(self.model.config, strand.length) else strand.needed

    def keys(self, strand: Strand) -> np.ndarray:
        """Equal up to a position in two strands only if the model computes the same there for both."""
        ids = strand.ids()
        keys = ids.copy()
        if strand.media:
            marks = [_unique_key(medium.key.encode()) for medium in strand.media]
            keys[strand.is_placeholder(ids)] = np.repeat(
                marks, [m.expansion.placeholders for m in strand.media]
            )
        if (spans := self.spans(strand, ids)) is not None:
            for span in np.unique(spans[spans > 0]):
                keys[spans == span] = _unique_key(keys[spans == span].tobytes())
        return keys[: self.needed(strand)]

    def packed(self, strands: Sequence[Strand], repaint: Repaint) -> Batch:
        speedups = self.family.speedups
        tree = grow_tree([self.keys(strand) for strand in strands], speedups.prefix_sharing)
        whole = [strand.ids() for strand in strands]
        ids = [row[: self.needed(strand)] for strand, row in zip(strands, whole, strict=True)]
        paths = {branch.row: branch.path for branch in tree.branches}
        labels = [
            strand.labels(row)[: self.needed(strand)] for strand, row in zip(strands, whole, strict=True)
        ]
        targets = [paths[index][row != IGNORED] for index, row in enumerate(labels)]

        media: list[Medium] = []
        for branch in tree.branches:
            strand = strands[branch.row]
            shared = strand.is_placeholder(ids[branch.row][: branch.shared]).sum()
            ends = np.cumsum([medium.expansion.placeholders for medium in strand.media])
            media += [medium for medium, end in zip(strand.media, ends, strict=True) if end > shared]

        inputs = {"input_ids": torch.from_numpy(tree.gather(ids))[None]}
        layout = None
        if speedups.packing:
            positions = [
                self.family.positions(
                    self.model, row, [(m.expansion.slot, m.expansion.layout) for m in strand.media]
                )
                for strand, row in zip(strands, ids, strict=True)
            ]
            inputs["position_ids"] = torch.from_numpy(tree.gather(positions)).unsqueeze(-2)
            spans = [self.spans(strand, row) for strand, row in zip(strands, whole, strict=True)]
            cut = [each[: len(row)] for each, row in zip(spans, ids, strict=True) if each is not None]
            order = tree.gather([np.arange(len(row)) for row in ids])
            layout = PackLayout(tree, order, number_spans(tree, cut) if cut else None, self.for_cpu)
        supervised = torch.from_numpy(np.concatenate([row[row != IGNORED] for row in labels]))
        batch = Batch(
            inputs, torch.from_numpy(np.concatenate(targets)), supervised, self._fetch(media, repaint), layout
        )
        batch.work = _work(strands, len(tree))
        return batch

    def padded(self, strands: Sequence[Strand], repaint: Repaint, from_features: bool = False) -> Batch:
        """Prompts, which have no answers, are padded on the left."""
        rows = [strand.ids() for strand in strands]
        side = "right" if strands[0].answers else "left"
        media = None
        if from_features or self._is_beyond_the_processor(strands) or not any(s.media for s in strands):
            tokenizer = self.encoder.tokenizer
            filler = next(
                t for t in (tokenizer.pad_token_id, self.encoder.template.stop_token) if t is not None
            )
            inputs = {"input_ids": _pad(rows, filler, side)}
            media = self._fetch([medium for strand in strands for medium in strand.media], repaint) or None
        else:
            inputs = self._through_the_processor(strands, rows, side, repaint)
        inputs["attention_mask"] = _pad([np.ones_like(row) for row in rows], 0, side)
        spans = [self.spans(strand, row) for strand, row in zip(strands, rows, strict=True)]
        if spans[0] is not None:
            inputs |= self.family.span_arguments(_pad(spans, 0, side))
        labels = _pad([s.labels(row) for s, row in zip(strands, rows, strict=True)], IGNORED, side).flatten()
        targets = (labels != IGNORED).nonzero()[:, 0]
        work = _work(strands, len(labels))
        if media is None:
            work["tower_runs"] = work["media"]
        return Batch(inputs, targets, labels[targets], media, padded=True, work=work)

    def _is_beyond_the_processor(self, strands: Sequence[Strand]) -> bool:
        """Stock processors cannot stack clips of unequal length, and some lose pictures that stand beside one."""
        return any(len(strand.media) > 1 and strand.sample.videos for strand in strands)

    def _fetch(self, media: Sequence[Medium], repaint: Repaint) -> list[Fetched]:
        distinct = {medium.key: medium for medium in media}
        fetched = {key: self.tower.fetch(medium, repaint(medium)) for key, medium in distinct.items()}
        return [fetched[medium.key] for medium in media]

    @cached_property
    def _padding_processor(self) -> Any:
        """A copy, because a tokenizer that is told to pad cannot be used by two threads at once."""
        processor = copy.deepcopy(self.encoder.template.processor)
        tokenizer = tokenizer_of(processor)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return processor

    def _through_the_processor(
        self, strands: Sequence[Strand], rows: list[np.ndarray], side: str, repaint: Repaint
    ) -> dict[str, Any]:
        def pixels(medium: Medium) -> Any:
            repainted = repaint(medium)
            return self.tower.inputs.pixels(medium) if repainted is None else repainted

        texts = [
            self.encoder.template.render(s.sample.turns[: s.turns], as_prompt=not s.answers) for s in strands
        ]
        if strands[0].media[0].kind == "image":
            media = {"images": [[pixels(medium) for medium in strand.media] for strand in strands]}
        else:
            media = video_arguments([[(pixels(m), m.info) for m in strand.media] for strand in strands])
        special = self.encoder.adds_special_tokens(texts[0])
        with self.padding_lock:
            # One row needs no padding, and so no copy, which takes a second with a large vocabulary.
            processor = self._padding_processor if len(strands) > 1 else self.encoder.template.processor
            inputs = processor(
                text=texts,
                padding=len(strands) > 1,
                padding_side=side,
                add_special_tokens=special,
                return_tensors="pt",
                **media,
            )
        for strand, row, ids, mask in zip(
            strands, rows, inputs["input_ids"], inputs["attention_mask"], strict=True
        ):
            if not np.array_equal(ids[mask.bool()][: len(row)].numpy(), row):
                raise RunError(
                    f"The processor's tokens for row {strand.sample.row} are not those that were checked."
                )
        width = max(map(len, rows))
        return {name: value[:, :width] if name in TOKEN_INPUTS else value for name, value in inputs.items()}


def _pad(rows: Sequence[Any], filler: int, side: str) -> torch.Tensor:
    tensors = [torch.from_numpy(row).long() for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)


def _work(strands: Sequence[Strand], computed: int) -> dict[str, int]:
    return {
        "tokens": sum(strand.length for strand in strands),
        "tokens_computed": computed,
        "media": sum(len(strand.media) for strand in strands),
    }


def padding_groups(strands: Sequence[Strand], size: int, family: Family) -> list[list[int]]:
    """Which strands the stock processor can take together: a video goes alone, and text apart from pictures."""
    alike: dict[object, list[int]] = {}
    for index, strand in enumerate(strands):
        alone = strand.sample.videos or (strand.media and family.pads_alone)
        alike.setdefault(("alone", index) if alone else bool(strand.media), []).append(index)
    return [group[start : start + size] for group in alike.values() for start in range(0, len(group), size)]
