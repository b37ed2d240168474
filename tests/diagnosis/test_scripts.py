"""Whole scripts under the doctor, against their labelled answers and against running them bare."""

import json
import re
from pathlib import Path

import pytest

FAILURES = Path(__file__).parent.parent / "data" / "failures"
# These wait out a timeout, or spend seconds importing.
SLOW = {
    "lone_barrier.py",
    "logged_regression.py",
    "healthy_fully_sharded.py",
    "healthy_two_view_text_encoder.py",
}
SLOW |= {"healthy_lora_trainer.py", "reloaded_adapter.py", "rewrapped_loss.py", "unmarked_image/train.py"}


def is_slow(folder, case):
    """The default run samples the cases that need several ranks."""
    more_ranks = case["ranks"] > 1 and folder.name != "basic" and case["file"] != "uneven_shards.py"
    return more_ranks or case["file"] in SLOW


def cases(healthy, marked=True):
    for answers in sorted(FAILURES.glob("*/cases.json")):
        for case in json.loads(answers.read_text()):
            if (case["kind"] == "healthy") == healthy:
                marks = [pytest.mark.exhaustive] if marked and is_slow(answers.parent, case) else []
                yield pytest.param(
                    answers.parent, case, id=f"{answers.parent.name}/{case['file']}", marks=marks
                )


def without_times(output):
    return [row for row in output.splitlines() if not re.search(r"train_runtime|\d\d:\d\d:\d\d", row)]


def last_error(stderr):
    return re.findall(r"^[\w.]*Error\b.{0,40}", stderr, flags=re.MULTILINE)[-1:]


@pytest.mark.parametrize(("folder", "case"), list(cases(healthy=False)))
def test_names_the_kind_and_the_culprit(forker, folder, case):
    outcome = forker.run(folder / case["file"], case["ranks"])
    assert not outcome.faults
    assert 1 <= len(outcome.reports) <= case["ranks"], outcome.stderr
    for report in outcome.reports:
        assert report["kind"] == case["kind"], outcome.stderr
        assert report["culprit"]["file"] == str(folder / case.get("culprit_file", case["file"])), (
            outcome.stderr
        )
        assert report["culprit"]["line"] in case["culprit_lines"], outcome.stderr
        assert report["cause"] and report["fix"]
        assert report["rank"] in ((None,) if case["ranks"] == 1 else (0, 1))


@pytest.mark.parametrize(("folder", "case"), list(cases(healthy=True)))
def test_leaves_a_healthy_script_as_it_is(forker, folder, case):
    watched = forker.run(folder / case["file"], case["ranks"])
    bare = forker.run(folder / case["file"], case["ranks"], doctor=False)
    assert watched.codes == bare.codes == [0] * case["ranks"], watched.stderr
    assert without_times(watched.stdout) == without_times(bare.stdout)
    assert not watched.reports and "vlmtune doctor" not in watched.stderr
    assert not watched.faults


@pytest.mark.exhaustive
@pytest.mark.parametrize(("folder", "case"), [c for c in cases(False, False) if c.values[1]["ranks"] == 1])
def test_a_failing_script_fails_as_it_would_alone(forker, folder, case):
    watched, bare = forker.run(folder / case["file"]), forker.run(folder / case["file"], doctor=False)
    assert watched.codes == bare.codes
    assert last_error(watched.stderr) == last_error(bare.stderr)
    assert without_times(watched.stdout) == without_times(bare.stdout)


@pytest.mark.parametrize(
    ("script", "phrases"),
    [
        ("basic/prefix_lm_attention.py", ["in LM", "SoftmaxBackward0", "[4, 8, 8]", ":11  saved here"]),
        (
            "variants/features_into_leaf/train.py",
            ["train.py:11  made a leaf here", "train.py:12  called from"],
        ),
        ("basic/video_adapter.py", ["no kernel for bfloat16", "one for float32, float64"]),
        ("variants/placeholder_for_class_token.py", ["10 placeholders", "8 features"]),
        ("basic/interleaved_llava.py", ["Index 10", "embed_tokens.weight has 10", "resize_token_embeddings"]),
    ],
)
def test_the_report_gives_the_real_values(forker, script, phrases):
    printed = forker.run(FAILURES / script).stderr.partition("vlmtune doctor:")[2]
    text = " ".join(printed.split())
    assert [phrase for phrase in phrases if " ".join(phrase.split()) not in text] == [], printed


def test_unused_parameters_are_named(forker):
    reports = forker.run(FAILURES / "basic/pair_tagger.py", ranks=2).reports
    assert [report["rank"] for report in reports] in ([0, 1], [1, 0])
    assert "pooler.weight, pooler.bias" in reports[0]["cause"]
