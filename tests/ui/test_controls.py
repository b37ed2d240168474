"""What the page's controls do, without a browser."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import astuple, replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("gradio")

import vlmtune
from tests.families.tiny import tiny_model
from tests.grounding import scenes
from tests.ui.browser import write_data
from vlmtune import Finding, InputError, Settings
from vlmtune.cli.flags import given_settings, with_underscores
from vlmtune.cli.parser import build_parser
from vlmtune.engine.run_folder import RunFolder
from vlmtune.settings.run_file import gather_settings, run_file_text
from vlmtune.ui import runs
from vlmtune.ui import values as form
from vlmtune.ui.advice import for_the_page
from vlmtune.ui.processes import Job
from vlmtune.ui.tabs import ask, rows
from vlmtune.ui.tabs.run import to_resume
from vlmtune.workflows.asking import BothModels

PARSER = build_parser()


def as_parsed(values):
    arguments = with_underscores(["train", *form.flags(form.given(values))])
    return Settings(**given_settings(PARSER.parse_args(arguments)))


def status_at_the_end(folder):
    deadline = time.monotonic() + 120
    while (status := runs.status(str(folder))).is_alive and time.monotonic() < deadline:
        time.sleep(0.2)
    return status


def test_every_setting_is_shown_for_some_task_and_starts_at_its_default():
    assert {name for task in form.TASKS for name in form.names_of(task)} == set(Settings.model_fields) - {
        "resume"
    }
    assert form.given(form.blank()) == {}


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "task": st.sampled_from(["chat", "grounding"]),
            "language_tuning": st.sampled_from(["lora", "full"]),
            "system_prompt": st.sampled_from(["--be brief", 'say "it\'s"', "a=b"]),
            "data_path": st.sampled_from([["my data.json", "-b.csv"], ["a,b.json"]]),
            "columns": st.just({"question": "The Q", "answer": "a"}),
            "config_overrides": st.just({"text_config.rope": {"factor": 2}}),
            "lora_target_modules": st.just(["q_proj", "v_proj"]),
            "report_to": st.just(["wandb"]),
            "span_mean_lengths_and_ratios": st.just([[2, 0.3]]),
            "gradient_checkpointing": st.booleans(),
            "augment": st.booleans(),
            "fast": st.booleans(),
            "max_steps": st.integers(-2, 3),
            "learning_rate": st.floats(0, 1),
        },
    )
)
def test_an_opened_run_gives_the_same_settings_again(values):
    settings = Settings(
        **{name: v for name, v in values.items() if name in form.names_of(form.task_of(values))}
    )
    shown = form.values_of(yaml.safe_load(run_file_text(settings)))
    assert as_parsed(shown).model_dump() == settings.model_dump()


def test_pairs_and_names_are_typed_as_in_a_terminal():
    settings = as_parsed(
        {"columns": "question=Q answer='The A'", "lora_target_modules": "q_proj, v_proj k_proj"}
    )
    assert settings.columns == {"question": "Q", "answer": "The A"}
    assert settings.lora_target_modules == ["q_proj", "v_proj", "k_proj"]
    assert Settings(columns=["image=Foto,", "answer=1.50"]).columns == {"image": "Foto", "answer": "1.50"}


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_shell_reads_the_command_as_it_was_meant():
    arguments = ["two words", "it's $HOME `x`", "a\x1b[2J'b\\n", "é\n*"]
    line = form.command_line(arguments)
    script = "vlmtune() { printf '%s\\0' \"$@\"; }\n" + line
    printed = subprocess.run(["bash"], input=script.encode(), capture_output=True).stdout
    assert printed.decode().split("\0")[:-1] == arguments and "\x1b" not in line


def test_rows_of_every_task_and_of_none(tmp_path):
    def shown(page=1, **settings):
        return astuple(rows.rows_page(settings, page))

    scenes.film(tmp_path / "wide.mp4")
    clips = scenes.write_rows(tmp_path / "clips.jsonl", [scenes.row()])
    assert shown(task="grounding", data_path=[clips])[0].count("<img") == 4
    (texts := tmp_path / "texts.txt").write_text("".join(f"line {number}\n" for number in range(20)))
    html, page, pages = shown(99, task="denoise", data_path=[str(texts)])
    assert "line 19" in html and "line 15" not in html and page == pages == 3
    assert "data-missing" in shown(data_path=[str(tmp_path / "no.json")])[0]
    assert "Not on this machine" in shown(data_path=["someone/something"])[0]
    assert "bad-setting" in shown(data_path=[str(texts)], lora_r="many")[0]


def test_an_unfinished_run_answers_from_its_last_checkpoint(tmp_path):
    typed = {"output_dir": str(tmp_path), "model_id": str(tmp_path), "max_image_size": "64", "device": "cpu"}
    assert ask.models(typed) == (
        {"run": str(tmp_path), "settings": {"max_image_size": "64", "device": "cpu"}},
        None,
    )
    (checkpoint := tmp_path / "checkpoint-7").mkdir()
    (checkpoint / "progress.json").write_text("{}")
    assert [model["run"] for model in ask.models(typed)] == [str(checkpoint)] * 2


@pytest.mark.parametrize(
    ("tuning", "models"),
    [
        ({}, 1),
        ({"projector_tuning": "full"}, 2),
        pytest.param({"language_tuning": "full"}, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_both_models_stay_loaded_and_answer_as_each_alone(tmp_path, tuning, models):
    write_data(tmp_path)
    settings = {"model_id": tiny_model(), "dtype": "float32", "max_steps": 1, "learning_rate": 0.1} | tuning
    vlmtune.train(data_path=tmp_path / "rows.jsonl", output_dir=(run := tmp_path / "run"), **settings)
    question, options = ("what", [str(tmp_path / "1.png")], []), {"max_new_tokens": 8, "dtype": "float32"}
    expected = [vlmtune.predict(model, *question, **options) for model in (tiny_model(), run)]
    both = BothModels(str(run), options)
    assert [both.ask(*question, as_base=as_base) for as_base in (True, False)] == expected
    loaded = [each.model for each in both.sessions.values()]
    assert [both.ask(*question, as_base=as_base) for as_base in (True, False)] == expected
    assert (
        expected[0] != expected[1]
        and len(loaded) == models
        and [each.model for each in both.sessions.values()] == loaded
    )


@pytest.mark.parametrize(("vision_tuning", "tower_runs"), [("frozen", 2), ("lora", 6)])
def test_both_models_share_a_tower_that_was_not_tuned(tmp_path, vision_tuning, tower_runs):
    write_data(tmp_path)
    settings = {
        "model_id": tiny_model(),
        "max_steps": 1,
        "learning_rate": 0.1,
        "vision_tuning": vision_tuning,
    }
    vlmtune.train(data_path=tmp_path / "rows.jsonl", output_dir=(run := tmp_path / "run"), **settings)
    options, runs = {"max_new_tokens": 4, "dtype": "float32"}, []
    both = BothModels(str(run), options)
    both.ask("what", [str(tmp_path / "3.png")], [])
    both.sessions[False].model.tower_blocks[0].mlp.register_forward_hook(lambda *_: runs.append(1))
    for question, picture in (("what", "1.png"), ("why", "1.png"), ("why", "2.png")):
        for as_base, model in ((True, tiny_model()), (False, run)):
            found = both.ask(question, [str(tmp_path / picture)], [], as_base)
            expected = vlmtune.predict(model, question, tmp_path / picture, **options)
            assert (found, found.confidence) == (expected, expected.confidence)
    assert len(runs) == tower_runs


def test_advice_names_fields_and_where_they_are():
    def worded(fix):
        return for_the_page(Finding("code", "Message.", fix)).fix

    assert worded("Add --model_id, for example a/b.") == "Fill in model_id, for example a/b."
    assert worded("Continue with --resume, or see `vlmtune check --json F`.").startswith(
        "Continue with Resume, or"
    )
    assert worded("Pass --chat_template FILE.") == (
        "Fill in chat_template. (chat_template is under All other settings › Model.)"
    )


def test_resume_takes_no_settings_from_another_run(tmp_path):
    (tmp_path / "run.yaml").write_text(run_file_text(Settings(model_id="own", learning_rate=0.03, lora_r=2)))
    origin = form.blank() | {
        "output_dir": "other",
        "model_id": "foreign",
        "learning_rate": "0.01",
        "seed": "1",
    }
    resumed = to_resume(origin | {"output_dir": str(tmp_path), "max_steps": "9"}, origin)
    own = {"model_id": "own", "learning_rate": "0.03", "lora_r": "2"}
    assert form.given(resumed) == own | {"max_steps": "9", "output_dir": str(tmp_path)}


def test_a_folder_that_holds_a_run_is_refused_at_once(tmp_path):
    RunFolder(str(tmp_path)).write_text("metrics.jsonl", "")
    with pytest.raises(InputError, match="already holds a run"):
        runs.start({"model_id": ".", "data_path": ["."], "output_dir": str(tmp_path)}, resume=False)
    assert Job.of(tmp_path) is None


def test_a_run_that_fails_shows_why(tmp_path):
    Job.start(tmp_path, {"lora_r": "<b>"})
    status = status_at_the_end(tmp_path)
    assert "lora_r cannot be &#39;&lt;b&gt;" in status.panel and not status.can_resume


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
def test_a_run_outlives_whatever_started_it(tmp_path):
    script = (
        "import os, sys, pathlib; from vlmtune.ui.processes import Job;"
        "Job.start(pathlib.Path(sys.argv[1]), dict(output_dir=sys.argv[1])); os.killpg(0, 9)"
    )
    # It imports for seconds before it refuses.
    starter = subprocess.run([sys.executable, "-c", script, tmp_path], start_new_session=True)
    job = Job.of(tmp_path)
    try:
        assert starter.returncode == -signal.SIGKILL and runs.status(str(tmp_path)).state == "starting"
        assert replace(job, born=job.born - 60).process is None  # another process that had the same number
    finally:
        job.stop()
    status = status_at_the_end(tmp_path)
    assert "The last start was stopped. No step is saved" in status.panel


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_stop_never_kills(tmp_path):
    script = "import signal, time; signal.signal(15, lambda *_: print(flush=True)); print(flush=True); time.sleep(60)"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=True
    ) as slow:
        Job(str(tmp_path), slow.pid, time.time()).save()
        for _ in range(3):
            assert slow.stdout.readline()
            runs.stop(str(tmp_path))
        runs.stop(str(tmp_path), at_once=True)
        assert slow.wait(30) == -signal.SIGKILL


def test_resume_gives_an_emptied_field_its_default(tmp_path, monkeypatch):
    (model := tmp_path / "model").mkdir()
    saved = Settings(model_id=str(model), model_revision="abc", learning_rate=0.01, system_prompt="Be brief.")
    RunFolder(str(tmp_path)).write_text("run.yaml", run_file_text(saved))
    monkeypatch.setattr(Job, "start", lambda _, settings: started.append(gather_settings(None, settings)))
    started = []
    runs.start({"model_id": str(model), "data_path": ["."], "output_dir": str(tmp_path)}, resume=True)
    assert [(s.learning_rate, s.system_prompt, s.model_revision) for s in started] == [(None, None, "abc")]
