"""Samples to tokens, exactly as the stock processor would, without touching a pixel."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
import xxhash

from vlmtune.data.problems import RowError
from vlmtune.data.sample import IMAGE_MARK, VIDEO_MARK, Sample
from vlmtune.families.spec import Family, Kind
from vlmtune.findings import Finding, InputError
from vlmtune.media.errors import MediaError
from vlmtune.media.sources import MediaSource, VideoSource
from vlmtune.media.survey import MediaInfo
from vlmtune.settings.schema import Settings
from vlmtune.tasks.chat.media_inputs import MediaInputs
from vlmtune.tasks.chat.strand_cache import Chunk, StrandCache
from vlmtune.tasks.chat.strands import Answer, ChatExample, Medium, Strand
from vlmtune.tasks.chat.template import OWN_TEMPLATE, ChatTemplate, Transcript

Surveyed = Mapping[MediaSource, MediaInfo | MediaError]
# Special tokens that are meant to be typed: the brackets of boxes and of what they refer to.
TYPED_TOKENS = re.compile(r"box|quad|\bref\b|_ref_|<loc\d|<seg\d")


@dataclass(frozen=True)
class _Expanded:
    """A transcript with its media written out. Each mark is (its place before, characters and tokens added)."""

    transcript: Transcript
    text: str
    media: tuple[Medium, ...]
    marks: list[tuple[int, int, int]]


class Encoder:
    def __init__(
        self, template: ChatTemplate, inputs: MediaInputs, family: Family, settings: Settings
    ) -> None:
        self.template, self.inputs, self.family, self.settings = template, inputs, family, settings
        self.tokenizer = template.tokenizer
        self.cache = StrandCache(template, whole_loss=not settings.mask_question_tokens)
        if not self.tokenizer.is_fast:
            fix = "Use a copy of the model that has a tokenizer.json."
            raise InputError(
                Finding("model-unreadable", "The tokenizer cannot say where its tokens stand.", fix)
            )
        markers = {getattr(template.processor, f"{kind}_token", None): kind for kind in family.takes}
        self.markers: dict[str, Kind] = {str(marker): kind for marker, kind in markers.items() if marker}
        self.find_markers = _any_of(self.markers)
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        special |= {
            *self.markers,
            *self.tokenizer.convert_ids_to_tokens(list(inputs.placeholder_ids.values())),
        }
        allowed = {IMAGE_MARK, VIDEO_MARK, *settings.allow_special_tokens}
        self.control_tokens = {
            t for t in special if t and t.strip() and t not in allowed and not TYPED_TOKENS.search(t)
        }
        self.find_control_token = _any_of(self.control_tokens)

    def encode(
        self, samples: Sequence[Sample], surveyed: Surveyed
    ) -> tuple[list[ChatExample], list[Finding]]:
        findings: list[Finding] = []
        chunk = []
        for sample in samples:
            problems = self._problems(sample, surveyed)
            findings += problems
            try:
                if not problems:
                    chunk.append((sample, self._media(sample, surveyed)))
            except RowError as problem:
                findings.append(problem.at(sample.file, sample.row))

        examples = []
        for whole in self.cache.recall(chunk) or self._encode_afresh(chunk, findings):
            sample = whole[0].sample
            strands, problems = self._cut(sample, whole)
            findings += problems
            if strands:
                digests = tuple(medium.info.digest for medium in strands[-1].media)
                content = "\0".join([*(turn.text for turn in sample.turns), *digests])
                tokens, identity = sum(s.length for s in strands), xxhash.xxh3_64_intdigest(content.encode())
                examples.append(ChatExample(sample, tokens, digests, identity, tuple(strands)))
        return examples, findings

    def _encode_afresh(self, chunk: Chunk, findings: list[Finding]) -> list[list[Strand]]:
        rows = []
        for sample, media in chunk:
            try:
                transcripts = self.template.transcripts(sample.turns)
                rows.append((sample, [self._expand(each, sample, media) for each in transcripts]))
            except RowError as problem:
                findings.append(problem.at(sample.file, sample.row))
        encodings = iter(self._tokenize([part.text for _, parts in rows for part in parts]))
        encoded = [[self._strand(sample, part, next(encodings)) for part in parts] for sample, parts in rows]
        if len(encoded) == len(chunk):
            self.cache.keep(chunk, encoded)
        return encoded

    def prompt(self, sample: Sample, turns: int, media: Sequence[Medium]) -> Strand:
        """The generation prompt after the sample's first `turns` turns."""
        text = self.template.render(sample.turns[:turns], as_prompt=True)
        earlier = self.template.transcripts(sample.turns[:turns])[-1] if turns > 2 else None
        spans = (
            earlier.answers if earlier and text.startswith(earlier.text[: earlier.answers[-1].stop]) else ()
        )
        expanded = self._expand(Transcript(text, turns, spans), sample, media)
        strand = self._strand(sample, expanded, self._tokenize([expanded.text])[0])
        return replace(strand, answers=(), answered=strand.answers, whole_loss=False)

    def checked_media(self, sample: Sample, surveyed: Surveyed) -> list[Medium]:
        if problems := self._problems(sample, surveyed):
            raise InputError(*problems)
        return self._media(sample, surveyed)

    def adds_special_tokens(self, text: str) -> bool:
        """The rule of `apply_chat_template`: a processor adds them unless the template has; a tokenizer never."""
        return self.template.takes_media and not (
            self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        )

    def _problems(self, sample: Sample, surveyed: Surveyed) -> list[Finding]:
        problems = []
        for kind, sources in (("image", sample.images), ("video", sample.videos)):
            if sources and kind not in self.markers.values():
                fix = f"Pick a model that takes {kind}s; `vlmtune models` lists them."
                problems.append(
                    sample.finding("media-not-taken", f"{self.family.name} takes no {kind}s.", fix)
                )
        for source in sample.media:
            if isinstance(error := surveyed[source], MediaError):
                problems.append(error.at(sample.file, sample.row))
        for number, turn in enumerate(sample.turns, 1):
            if typed := self.find_control_token.search(turn.text):
                message = f"Turn {number} holds {typed.group()}, which the model reads as a special token."
                fix = "Remove it, since the template adds such tokens; or list it in allow_special_tokens."
                problems.append(sample.finding("special-token", message, fix))
        return problems

    def _media(self, sample: Sample, surveyed: Surveyed) -> list[Medium]:
        media: list[Medium] = []
        for source in sample.media:
            kind: Kind = "image" if len(media) < len(sample.images) else "video"
            info = surveyed[source]
            assert isinstance(info, MediaInfo)
            if isinstance(source, VideoSource):
                # Processors work out the rate of sampling from this count, so it must cover just the clip.
                seconds = min(source.end or info.duration, info.duration) - (source.start or 0)
                info = replace(info, total_frames=max(len(info.indices), round(seconds * info.fps)))
            media.append(Medium(source, info, kind, True, self.inputs.expansion(kind, info, True)))
        pictures = media[: len(sample.images)]
        if len(pictures) > 1 and self.family.pictures_interact([each.expansion.layout for each in pictures]):
            media[: len(pictures)] = [
                replace(each, alone=False, expansion=self.inputs.expansion("image", each.info, False))
                for each in pictures
            ]
        return media

    def _expand(self, transcript: Transcript, sample: Sample, media: Sequence[Medium]) -> _Expanded:
        said = "".join(turn.text for turn in sample.turns[: transcript.turns])
        waiting = {
            kind: [medium for medium in media if medium.kind == kind][: said.count(mark)]
            for kind, mark in (("image", IMAGE_MARK), ("video", VIDEO_MARK))
        }
        found = list(self.find_markers.finditer(transcript.text))
        if sorted(self.markers[match.group()] for match in found) != [
            m.kind for ms in waiting.values() for m in ms
        ]:
            message = (
                f"The template writes {len(found)} placeholders for {sum(map(len, waiting.values()))} media."
            )
            raise RowError("template-drops-text", message, f"Keep media in user turns. {OWN_TEMPLATE}")
        if not found:
            return _Expanded(transcript, transcript.text, (), [])
        texts = ([medium.expansion.text for medium in waiting[kind]] for kind in ("image", "video"))
        (text,), (replaced,) = self.template.processor.get_text_with_replacements([transcript.text], *texts)
        placed, marks = [], []
        for each in replaced:
            placed.append(medium := waiting[each["type"]].pop(0))
            tokens = medium.expansion.placeholders - len(medium.expansion.runs)
            marks.append((each["span"][0], len(each["replacement"]) - len(each["text"]), tokens))
        return _Expanded(transcript, text, tuple(placed), marks)

    def _tokenize(self, texts: list[str]) -> list[Any]:
        encodings: list[Any] = [None] * len(texts)
        for special in (False, True):
            if chosen := [i for i, text in enumerate(texts) if self.adds_special_tokens(text) == special]:
                batch = self.tokenizer([texts[i] for i in chosen], add_special_tokens=special, verbose=False)
                for index, encoding in zip(chosen, batch.encodings, strict=True):
                    encodings[index] = encoding
        return encodings

    def _strand(self, sample: Sample, expanded: _Expanded, encoding: Any) -> Strand:
        offsets = encoding.offsets
        while offsets and offsets[-1] == (0, 0):  # an end token that the tokenizer itself appended
            offsets.pop()
        answers = []
        for start, stop, ended in expanded.transcript.answers:
            characters = sum(added for place, added, _ in expanded.marks if place < start)
            tokens = sum(added for place, _, added in expanded.marks if place < start)
            first = bisect_right(offsets, start + characters, key=itemgetter(1))
            last = bisect_left(offsets, stop + characters, key=itemgetter(0))
            answers.append(Answer(first + tokens, last + tokens, None if ended else self.template.stop_token))
        compact = np.array(encoding.ids, dtype=np.int32)
        length = len(compact) + sum(added for *_, added in expanded.marks)
        whole_loss = bool(answers) and not self.settings.mask_question_tokens
        return Strand(
            sample, expanded.transcript.turns, compact, expanded.media, tuple(answers), length, whole_loss
        )

    def _cut(self, sample: Sample, strands: list[Strand]) -> tuple[list[Strand], list[Finding]]:
        limit, longest = self.settings.model_max_length, max(strands, key=lambda strand: strand.length)
        if not limit or longest.length <= limit:
            return strands, []
        fix = f"Raise model_max_length to {longest.length}, lower max_image_size, or shorten the row."
        length = f"The row has {longest.length} tokens, and model_max_length {limit}"
        if longest.is_placeholder(longest.ids()[limit - 1 :]).any():
            return [], [sample.finding("cuts-media", f"{length} cuts into its media.", fix)]
        cut = [kept for strand in strands if (kept := strand.cut_at(limit)).answers]
        if not cut:
            return [], [sample.finding("cuts-all-answers", f"{length} leaves no token of an answer.", fix)]
        lost = sum(strand.supervised for strand in strands) - sum(strand.supervised for strand in cut)
        message = f"{length} cuts off {lost} supervised tokens, the stop token among them."
        return cut, [sample.finding("cuts-answer", message, fix, "warning")] if lost else []


def _any_of(tokens: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
