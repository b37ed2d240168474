"""Scores of generated answers, each a fraction where more is better."""

import re
from collections.abc import Sequence
from statistics import fmean

from rapidfuzz.distance import LCSseq, Levenshtein
from sacrebleu.metrics import BLEU

# Chinese and Japanese have no spaces, so there each character counts as a word.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(f"[{UNSPACED}]|[^\\W_{UNSPACED}]+")


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def exact_match(answer: str, truth: str) -> float:
    """Letter case, spacing and a closing full stop do not count."""
    return float(_folded(answer).removesuffix(".") == _folded(truth).removesuffix("."))


def anls(answer: str, truth: str) -> float:
    similarity = Levenshtein.normalized_similarity(_folded(answer), _folded(truth))
    return similarity if similarity > 0.5 else 0.0


def rouge_l(answer: str, truth: str) -> float:
    said, meant = WORD.findall(answer.casefold()), WORD.findall(truth.casefold())
    return (
        2 * LCSseq.similarity(said, meant) / (len(said) + len(meant)) if meant else exact_match(answer, truth)
    )


def score_answers(answers: Sequence[str], truths: Sequence[str]) -> dict[str, float]:
    scores = {each.__name__: fmean(map(each, answers, truths)) for each in (exact_match, anls, rouge_l)}
    tokenize = "zh" if any(re.search(f"[{UNSPACED}]", truth) for truth in truths) else "13a"
    bleu = BLEU(tokenize=tokenize, effective_order=True, force=True).corpus_score(
        list(answers), [list(truths)]
    )
    return scores | {"bleu": min(1.0, bleu.score / 100)}
