"""The page with real workers and tiny models, in Chromium. Each worker imports torch anew."""

import csv
import json
import re
import shutil
import time

import psutil
import pytest
import yaml
from playwright.sync_api import expect

import vlmtune
from tests.families.tiny import tiny_model
from tests.grounding import scenes
from tests.ui.browser import (
    ask,
    choose,
    chromium_page,
    command,
    field,
    fill,
    look,
    press,
    server,
    tab,
    unfold,
    write_data,
)
from vlmtune.findings import printable
from vlmtune.settings.schema import GrpoSettings
from vlmtune.ui.processes import Job

pytest.importorskip("gradio")
pytestmark = pytest.mark.exhaustive


def steps_in(run):
    events = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [event["step"] for event in events if "loss" in event]


@pytest.fixture
def run(tmp_path):
    yield (folder := tmp_path / "my run")
    if job := Job.of(folder):
        job.kill()


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expect.set_options(timeout=100_000)
    write_data(tmp_path)
    with chromium_page() as page, server(tmp_path) as (address, process):
        page.goto(address)
        page.wait_for_url(re.compile("/$"))
        page.address, page.server = address, psutil.Process(process.pid)
        yield page
        assert not [each for each in psutil.Process(process.pid).memory_maps() if "libtorch" in each.path]


def answers(page):
    return [page.locator(f"#{side} .vt-answer").text_content() for side in ("base", "tuned")]


def test_a_check_stands_only_for_what_was_checked(page, tmp_path):
    check, verdict = page.locator("#check"), page.locator("#check [role=status]")
    (tmp_path / "good.jsonl").write_text((tmp_path / "rows.jsonl").read_text())
    write_data(tmp_path, missing=True)
    fill(page, model_id=tiny_model(), data_path="good.jsonl")
    press(page, "Check")
    expect(check).to_contain_text("s so far")
    [worker] = page.server.children()
    worker.suspend()
    look(page, "checking")

    second = page.context.browser.new_page()
    second.goto(page.address)
    second.wait_for_url(re.compile("/$"))
    fill(second, model_id=tiny_model(), data_path="good.jsonl")
    press(second, "Check")
    expect(second.locator("#check")).to_contain_text("Waiting for other work")
    press(second, "Cancel the check")
    expect(second.locator("#check")).to_have_text("Cancelled")
    second.close()

    fill(page, data_path="rows.jsonl")
    press(page, "Check")
    expect(verdict).to_have_text("not ready to train")
    expect(check.locator(".vt-finding").first).to_contain_text(re.compile("rows.jsonl, row 3.*<b>gone.png"))
    expect(check.locator("mark").first).to_be_visible()
    look(page, "finding")

    fill(page, data_path="good.jsonl")
    press(page, "Check")
    expect(verdict).to_have_text("ready to train")
    expect(check).to_contain_text("each with 8 rows")
    vlmtune.train(
        model_id=tiny_model(), data_path=tmp_path / "good.jsonl", max_steps=1, output_dir=tmp_path / "a"
    )
    fill(page, output_dir="a")
    expect(verdict).to_be_hidden()
    look(page, "outdated")
    press(page, "Check")
    expect(verdict).to_have_text("not ready to train")
    expect(check).to_contain_text("already holds a finished run")


def test_a_run_a_stop_a_resume_and_an_answer(page, tmp_path, run):
    state = page.locator("#run [role=status]")
    fill(page, model_id=tiny_model(), data_path="rows.jsonl", output_dir="my run", eval_fraction=0.2)
    fill(page, num_train_epochs=10_000, learning_rate=0.05, per_device_train_batch_size=2)
    unfold(page, "All other settings", "Saving, evaluation")
    fill(page, max_new_tokens=12, save_steps=10)
    press(page, "Train")
    expect(state).to_have_text("starting")
    expect(state).to_have_text("training")
    while not (run / "checkpoint-10").is_dir():
        time.sleep(0.1)
    # Paused, so that each state can be seen.
    (training := Job.of(run).process).suspend()
    page.reload()
    expect(state).to_have_text("training")
    expect(page.locator("#run polyline")).to_have_count(3)
    look(page, "training")

    ask(page, "what colour", tmp_path / "1.png")
    expect(page.locator("#tuned")).to_contain_text(re.compile(r"checkpoint-\d+0, on the CPU"))
    ask(page, "what is this")

    tab(page, "Run")
    page.get_by_role("button", name="Stop", exact=True).dblclick(delay=200)
    expect(state).to_have_text("stopping")
    look(page, "stopping")
    training.resume()
    expect(state).to_have_text("stopped")
    stopped_at = steps_in(run)[-1]
    expect(page.locator("#run")).to_contain_text(f"Resume continues after step {stopped_at}")

    fill(page, per_device_train_batch_size=3)
    press(page, "Resume")
    expect(page.locator("#run")).to_contain_text("per_device_train_batch_size was 2 and is now 3")
    expect(state).to_have_text("stopped")
    expect(page.locator("#run")).not_to_contain_text("Vision tower")
    look(page, "resume-refused")

    unfold(page, "All other settings", "Optimisation")
    fill(page, per_device_train_batch_size=2, max_steps=stopped_at + 5, learning_rate="")
    expect(page.locator("#changes")).to_contain_text("learning_rate from 0.05 to its default")
    press(page, "Resume")
    expect(state).to_have_text("finished")
    assert steps_in(run) == list(range(1, stopped_at + 6))
    assert yaml.safe_load((run / "run.yaml").read_text())["learning_rate"] <= 0.001

    ask(page, "--what colour is this")
    look(page, "answered")
    asked = {"prompt": "--what colour is this", "images": tmp_path / "1.png", "max_new_tokens": 12}
    expected = [printable(vlmtune.predict(model, **asked)).strip() for model in (tiny_model(), run)]
    assert answers(page) == expected and expected[0] != expected[1]
    (tmp_path / "notes.txt").write_text("no picture")
    ask(page, "what is this", tmp_path / "notes.txt")
    expect(page.locator("#tuned")).to_contain_text("upload a picture or a video")
    expect(page.locator("#tuned")).not_to_contain_text(re.compile("row|/"))

    tab(page, "Run")
    (tmp_path / "empty.jsonl").touch()
    unfold(page, "Saving, evaluation")
    field(page, "overwrite_output_dir").check()
    fill(page, data_path="empty.jsonl")
    press(page, "Train")
    expect(page.locator("#run")).to_contain_text("The last start did not get to a step")
    expect(state).to_have_text("finished")
    run.rename(tmp_path / "renamed")
    fill(page, output_dir="renamed")
    expect(page.locator("#run .vt-title")).to_have_text("renamed finished")


def test_several_ranks_stop_saved_or_at_once(page, run):
    state = page.locator("#run [role=status]")
    fill(page, model_id=tiny_model(), data_path="rows.jsonl", output_dir="my run", num_train_epochs=10_000)
    unfold(page, "All other settings", "Several devices")
    fill(page, nproc=2)
    expect(command(page)).to_have_value(re.compile("nproc 2"))
    press(page, "Train")
    expect(state).to_have_text("training")
    press(page, "Stop")
    expect(state).to_have_text("stopped")
    saved = steps_in(run)[-1]
    assert (run / f"checkpoint-{saved}").is_dir()

    press(page, "Resume")
    expect(state).to_have_text("starting")
    while steps_in(run)[-1] <= saved + 1:
        time.sleep(0.2)
    for rank in (ranks := Job.of(run).process.children()):
        rank.suspend()
    press(page, "Stop")
    press(page, "Stop at once")
    expect(page.locator("#run")).to_contain_text(f"Resume continues after step {saved}")
    assert len(ranks) == 2 and all(not r.is_running() or r.status() == psutil.STATUS_ZOMBIE for r in ranks)
    page.goto((run / "report.html").as_uri())
    expect(page.get_by_role("status")).to_have_text("stopped")
    expect(page.locator("meta[http-equiv=refresh]")).to_have_count(0)


def test_videos_and_boxes_in_ask(page, tmp_path):
    scenes.film(video := tmp_path / "wide.mp4")
    clips = scenes.write_rows(tmp_path / "clips.jsonl", [scenes.row()])
    (tmp_path / "chat.jsonl").write_text(
        json.dumps({"video": "wide.mp4", "question": "what", "answer": "red"})
    )
    (tmp_path / "boxes").mkdir()
    model = scenes.write_tiny_model(tmp_path / "boxes")
    vlmtune.train(
        task="grounding", model_id=model, data_path=clips, max_steps=1, output_dir=tmp_path / "tubes"
    )
    chat = {"model_id": tiny_model("llava_onevision"), "num_frames": 2, "learning_rate": 0.1}
    vlmtune.train(data_path=tmp_path / "chat.jsonl", max_steps=1, output_dir=tmp_path / "chat", **chat)

    fill(page, output_dir="tubes")
    ask(page, "red bar after sunrise", video)
    expect(page.locator("#base img").first).to_be_visible()
    assert (
        answers(page)[1][:100]
        == vlmtune.predict(tmp_path / "tubes", "red bar after sunrise", videos=video)[:100]
    )
    look(page, "boxes")
    unfold(page, "All other settings", "Saving, evaluation")
    fill(page, output_dir="chat", max_new_tokens=6)
    ask(page, "what")
    expected = vlmtune.predict(tmp_path / "chat", "what", videos=video, max_new_tokens=6)
    assert answers(page)[1] == printable(expected).strip()


def test_a_run_is_exported(page, tmp_path):
    shown = page.locator("#export")
    tab(page, "Export")
    press(page, "Export the run")
    expect(shown).to_contain_text("output_dir is empty")
    vlmtune.train(
        model_id=tiny_model("llava"),
        data_path=tmp_path / "rows.jsonl",
        max_steps=1,
        output_dir=tmp_path / "a",
    )
    fill(page, output_dir="a")
    press(page, "Export the run")
    expect(shown).to_contain_text(re.compile("a-hub holds README.md, .*model.safetensors"))
    assert (tmp_path / "a-hub/config.json").is_file()
    page.get_by_text("GGUF, for llama.cpp").click()
    expect(field(page, "quantize")).to_be_visible()
    look(page, "exported")
    press(page, "Export the run")
    expect(shown).to_contain_text("Choose the folder for the Hub")


def test_rewards_are_watched_and_a_folder_is_labelled(page, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def length(completions, **_):\n    return [len(str(c)) for c in completions]"
    )
    fill(page, model_id=tiny_model(), data_path="rows.jsonl", output_dir="a", num_train_epochs=1)
    choose(page, "task", "grpo")
    fill(page, reward_funcs="reward.py:length")
    unfold(page, "All other settings", "Saving, evaluation", GrpoSettings.__doc__)
    fill(page, max_new_tokens=4, max_completion_length=4)
    press(page, "Train")
    expect(page.locator("#run [role=status]")).to_have_text("finished")
    expect(page.get_by_role("img", name="Reward by step")).to_be_visible()
    look(page, "rewards")

    (folder := tmp_path / "new").mkdir()
    for name in ("1.png", "2.png"):
        shutil.copy(tmp_path / name, folder)
    tab(page, "Label")
    fill(page, Folder="new")
    press(page, "Label them")
    expect(page.locator("#label")).to_contain_text("Write a question")
    page.get_by_role("textbox", name="Question").last.fill("what colour")
    press(page, "Label them")
    expect(page.locator("#label")).to_contain_text("2 of 2 rows are answered")
    look(page, "labelled")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        assert [(row["images"][-5:], row["question"]) for row in csv.DictReader(file)] == [
            (name, "what colour") for name in ("1.png", "2.png")
        ]
