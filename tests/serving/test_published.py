"""The files that may be published say all that serving needs, and nothing about the data or the machine."""

import contextlib
import json
import re
import shutil
import stat
import subprocess
import tempfile

import pytest
from transformers.video_utils import VideoMetadata

import vlmtune
from tests.families import compare, oracle
from tests.families.rows import VIDEO_ROWS, row, write_held_out, write_rows
from tests.families.tiny import FAMILIES, tiny_model

PROMPT = "Answer in ```English```."
QUESTION = "what colour?"


def published(run, folder):
    """A copy of what git takes from `run`."""
    with tempfile.TemporaryDirectory() as repository:
        git = ["git", "--git-dir", repository]
        subprocess.run([*git, "init", "--quiet"], check=True)
        listing = [*git, "--work-tree", run, "ls-files", "--others", "--exclude-standard"]
        names = subprocess.check_output(listing, cwd=run, text=True).splitlines()
    folder.mkdir(parents=True)
    for name in names:
        shutil.copy(run / name, folder / name)
    return folder


def follow_the_card(folder, **replacements):
    code = "".join(re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL))
    for old, new in replacements.items():
        code = code.replace(old, new)
    with contextlib.chdir(folder):
        exec(code, names := {})  # noqa: S102 - our own card
    return names


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its base model has another end token than its template, and its rows bring one system prompt."""
    rows = [row(f"<image>{QUESTION}", "reddish", image="a.png", system_prompt=PROMPT)]
    data = write_rows(tmp_path_factory.mktemp("published"), rows)
    settings = {"max_steps": 50, "learning_rate": 0.01, "lora_on_head": True, "max_new_tokens": 1}
    held_out = write_held_out(data.parent, rows)
    return compare.train("qwen2_5_vl", data, data.parent / "run", eval_data_path=held_out, **settings)


@pytest.fixture(scope="module")
def merged(run):
    return vlmtune.merge(run, run.parent / "merged")


def test_a_system_prompt_that_all_rows_share_is_served(run, merged, tmp_path):
    bare = write_held_out(tmp_path, [row(f"<image>{QUESTION}", "reddish", image="a.png")])
    trained = compare.metrics(run)[-1]["eval_loss"]
    copy = published(run, tmp_path / "copy")
    for folder, where in ((run, {}), (merged, {}), (copy, {"model_id": tiny_model("qwen2_5_vl")})):
        found = vlmtune.evaluate(folder, bare, base=False, **where).scores["loss"]
        assert found == pytest.approx(trained, rel=1e-3)
    other = vlmtune.evaluate(merged, bare, system_prompt="Other.").scores["loss"]
    assert other != pytest.approx(trained, rel=1e-3)
    with pytest.raises(vlmtune.InputError, match="--model_id"):
        vlmtune.predict(copy, QUESTION)


def test_predict_does_not_inherit_the_limit_on_trainings_answers(run):
    assert vlmtune.predict(run, QUESTION, run.parent / "a.png") == "reddish"


def test_the_cards_lines_give_the_trained_answer_and_stop(run, merged):
    for folder in (run, merged):
        names = follow_the_card(folder, **{"Your question": QUESTION, "picture.png": "../a.png"})
        assert names["answer"] == "reddish" and names["messages"][0]["content"][0]["text"] == PROMPT
    card = (merged / "README.md").read_text()
    assert "qwen2\\_5\\_vl" in card and "| Held out |" in card


@pytest.mark.parametrize("has_record", [True, False])
def test_load_model_stops(run, has_record, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    for name in () if has_record else ("generation_config.json", "vlmtune_config.json"):
        (folder / name).unlink(missing_ok=True)
    processor, [record] = oracle.load_processor(run), json.loads((run.parent / "data.json").read_text())
    inputs = oracle.stock_inputs(processor, record, run.parent, turns=2, as_prompt=True)
    generated = vlmtune.load_model(folder).generate(**inputs, max_new_tokens=20)
    assert processor.decode(generated[0, inputs["input_ids"].shape[1] :]) == "reddish<|im_end|>"


def test_no_row_or_path_is_published_and_all_files_are_equally_readable(run, merged, tmp_path):
    secrets = (str(run.parent.parent), str(tiny_model("qwen2_5_vl").parent), QUESTION, "reddish")
    for folder in (published(run, tmp_path / "copy"), published(merged, tmp_path / "merged")):
        assert {"vlmtune_config.json", "generation_config.json", "README.md"} <= {
            f.name for f in folder.iterdir()
        }
        for file in folder.iterdir():
            assert not [secret for secret in secrets if secret.encode() in file.read_bytes()], file
        assert len({stat.S_IMODE(file.stat().st_mode) for file in folder.glob("[!.]*")}) == 1


def test_a_record_sets_only_what_shapes_the_input(merged, tmp_path):
    copy = shutil.copytree(merged, tmp_path / "copy")
    record = json.loads((file := copy / "vlmtune_config.json").read_text())
    record["settings"]["chat_template"] = "missing.jinja"
    file.write_text(json.dumps(record))
    assert vlmtune.predict(copy, QUESTION, merged.parent / "a.png") == "reddish"
    file.write_text("[")
    with pytest.raises(vlmtune.InputError, match="damaged"):
        vlmtune.predict(copy, QUESTION)


def video_cases():
    for family in (name for name, (*_, takes_video) in FAMILIES.items() if takes_video):
        for frames in ({"num_frames": 6}, {"fps": 2}):
            is_sampled = (family, *frames) in (("smolvlm", "num_frames"), ("qwen2_5_vl", "fps"))
            yield pytest.param(family, frames, marks=[] if is_sampled else [pytest.mark.exhaustive])


@pytest.mark.parametrize(("family", "frames"), list(video_cases()))
def test_a_merged_model_builds_its_inputs_as_the_run_did(family, frames, tmp_path):
    data = write_rows(tmp_path, VIDEO_ROWS[:1])  # three seconds, in 12 frames
    settings = {"system_prompt": "Be brief.", "mask_question_tokens": False, "max_image_size": 56} | frames
    held_out = write_held_out(tmp_path, VIDEO_ROWS[:1])
    settings |= {"eval_data_path": held_out, "max_steps": 1, "max_new_tokens": 1}
    run = compare.train(family, data, tmp_path / "run", **settings)
    merged = vlmtune.merge(run, tmp_path / "merged")
    loss = vlmtune.evaluate(merged, held_out, max_new_tokens=1).scores["loss"]
    assert loss == pytest.approx(compare.metrics(run)[-1]["eval_loss"], rel=1e-5)
    for folder in (run, merged):
        videos = oracle.load_processor(folder).video_processor
        rule = {"num_frames": videos.num_frames, "fps": videos.fps}
        assert videos.do_sample_frames
        # GLM-4.6V's processor has a rate of its own. 4.1V's takes no count, but its default rate gives 6 too.
        expected = 12 if type(videos).__name__ == "Glm46VVideoProcessor" else 6
        assert len(videos.sample_frames(VideoMetadata(12, 4.0, duration=3.0), **rule)) == expected
