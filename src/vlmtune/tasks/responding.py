"""A language model's answers to questions that have no true answer beside them."""

from collections.abc import Callable, Sequence

from vlmtune.data.sample import Sample
from vlmtune.findings import Finding, InputError
from vlmtune.results import Answer
from vlmtune.tasks.base import Request
from vlmtune.tuning.blocks import patch_forward
from vlmtune.vlm.boxes import frames_of, objects_in
from vlmtune.vlm.building import takes_fast_path
from vlmtune.vlm.constraint import Grammars
from vlmtune.vlm.feature_cache import FeatureCache
from vlmtune.vlm.language_model import LanguageModel
from vlmtune.vlm.last_call import remembering_towers
from vlmtune.vlm.model import VLM
from vlmtune.vlm.model_check import check_rows
from vlmtune.vlm.sampling import Sampling
from vlmtune.vlm.sequence import TokenSequence
from vlmtune.vlm.tower import Tower


class LanguageResponder:
    def __init__(self, model: LanguageModel, prompt: Callable[[Sample], TokenSequence]) -> None:
        self.model, self.prompt, self.grammars = model, prompt, Grammars(model)
        # The numbers of pictures and videos with which the fast path has passed its self-test.
        self.tested: set[tuple[int, int]] = set()
        self.may_be_fast = True
        # In memory only, for a picture whose questions reach into the next batch.
        self.recent = FeatureCache("", disk_bytes=0)
        self.towers = remembering_towers(model)

    def __call__(self, samples: Sequence[Sample], request: Request) -> list[Answer | InputError]:
        if request.output_video:
            raise InputError(Finding("bad-setting", "output_video is for grounding models.", "Leave it out."))
        results: dict[int, Answer | InputError] = {}
        prompts: dict[int, TokenSequence] = {}
        for place, sample in enumerate(samples):
            try:
                prompts[place] = self.prompt(sample)
            except InputError as error:
                results[place] = error
        if check_rows(self.model, [[prompt] for prompt in prompts.values()]):
            for place in list(prompts):
                if errors := check_rows(self.model, [[prompts[place]]]):
                    results[place] = InputError(*errors)
                    del prompts[place]
        if sound := list(prompts.values()):
            fast = self._is_fast(sound)
            vlm = VLM(Tower(self.model, self.recent if fast else None), fast)
            with patch_forward(self.towers if len(sound) == 1 else {}):
                completions = vlm.generate(sound, self._sampling(request))
            for prompt, each in zip(sound, completions, strict=True) if request.reads_boxes else ():
                each.answer.objects = objects_in(each.answer, frames_of(vlm.family.boxes, prompt.media))
            results.update(zip(prompts, (each.answer for each in completions), strict=True))
        return [results[place] for place in range(len(samples))]

    def _sampling(self, request: Request) -> Sampling:
        constraint = self.grammars.start(request.json_schema).copy if request.json_schema else None
        return Sampling(
            request.max_new_tokens,
            request.batch_size,
            request.temperature,
            request.top_p,
            request.top_k,
            request.seed,
            constraint,
        )

    def _is_fast(self, prompts: Sequence[TokenSequence]) -> bool:
        if len(prompts) == 1:  # it has nothing to share
            return False
        sorts = {(min(2, len(each.sample.images)), min(2, len(each.sample.videos))) for each in prompts}
        if self.may_be_fast and not sorts <= self.tested:
            # The self-test compares losses, so each prompt gets the shortest of answers.
            trials = [each.followed_by([self.model.preprocessor.stop_token]) for each in prompts]
            self.may_be_fast = takes_fast_path(self.model, trials)
            self.tested |= sorts
        return self.may_be_fast
