"""All that the page does with no model, in Chromium, on one server."""

import io
import json
import re
import shlex
import shutil
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

import vlmtune
from tests.families.tiny import tiny_model
from tests.ui.browser import (
    NASTY_SHOWN,
    WIDE,
    choose,
    chromium_page,
    command,
    field,
    fill,
    free_port,
    look,
    press,
    server,
    tab,
    unfold,
    write_data,
    write_rows,
)

pytest.importorskip("gradio")
expect.set_options(timeout=30_000)


class Hub(BaseHTTPRequestHandler):
    """The second word of a model's name says how it answers."""

    def do_HEAD(self):
        kind = self.path.split("/")[2]
        time.sleep(8 * (kind == "hanging"))
        status, code = {"gated": (403, "GatedRepo"), "failing": (503, "")}.get(kind, (404, "RepoNotFound"))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def hub_environment(home):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        yield {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        hub.shutdown()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two runs with the same held-out rows: `a` is finished, and `b` has only its checkpoint."""
    folder = tmp_path_factory.mktemp("page")
    rows = write_data(folder)
    write_rows(folder / "seen.jsonl", rows[1:5])
    held_out = [row | {"question": f"{row['question']} {n}"} for row in rows[5:] for n in (1, 2)]
    write_rows(folder / "unseen.jsonl", held_out)
    shared = {"model_id": tiny_model(), "max_steps": 2, "max_new_tokens": 2, "dtype": "float32"}
    shared |= {"data_path": folder / "seen.jsonl", "eval_data_path": folder / "unseen.jsonl"}
    for name, rate in (("a", 0.01), ("other", 0.03)):
        vlmtune.train(output_dir=folder / name, learning_rate=rate, **shared)
    shutil.copytree(folder / "other", folder / "b")
    (folder / "b/summary.json").unlink()
    with (
        hub_environment(folder / "hf") as environment,
        chromium_page() as page,
        server(folder, XDG_CACHE_HOME=str(folder / "cache"), **environment) as (address, process),
    ):
        yield SimpleNamespace(page=page, address=address, folder=folder)
        assert not [each for each in psutil.Process(process.pid).memory_maps() if "libtorch" in each.path]


@pytest.fixture
def page(site):
    site.page.goto(site.address.replace("?", "download/none?"))  # the same site, with no form that is saving
    site.page.evaluate("localStorage.clear()")
    site.page.goto(site.address)
    site.page.wait_for_url(re.compile("/$"))
    return site.page


def open_run(page, folder):
    tab(page, "Run")
    field(page, "Open a run").fill(str(folder))
    page.keyboard.press("Enter")
    expect(page.locator("#run .vt-title")).to_have_text(re.compile(rf"^{folder.name} "))


@pytest.mark.exhaustive
def test_the_form_shows_its_task_and_outlasts_a_reload(page):
    expect(page.locator("#rows")).to_contain_text("Start with your data")
    look(page, "empty")
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.get_by_role("button", name="Train", exact=True)).to_be_in_viewport(ratio=1)
    page.set_viewport_size(WIDE)
    fill(page, model_id="org/model", output_dir="my run", learning_rate=0.05)
    unfold(page, "All other settings", "What trains", "Optimisation", "Speed and memory")
    fill(page, lora_r=4)
    expect(command(page)).to_have_value(re.compile("lora_r 4"))
    expect(page.get_by_role("button", name="Video grounding")).to_be_hidden()

    choose(page, "task", "grounding")
    expect(page.get_by_role("button", name="Video grounding")).to_be_visible()
    expect(field(page, "lora_r")).to_be_hidden()
    for name, default in (
        ("language_tuning", "full"),
        ("vision_tuning", "full"),
        ("group_by_image", "False"),
    ):
        expect(field(page, name)).to_have_value(f"{default} (default)")
    expect(field(page, "max_grad_norm")).to_have_attribute("placeholder", "0.1")
    expect(command(page)).not_to_have_value(re.compile("lora_r"))
    look(page, "grounding")

    page.reload()
    expect(field(page, "task")).to_have_value("grounding")
    expect(command(page)).to_have_value(re.compile("grounding"))
    assert shlex.split(command(page).input_value().replace("\\\n", "")) == [
        *("vlmtune", "train", "--model_id", "org/model", "--output_dir", "my run"),
        *("--task", "grounding", "--learning_rate", "0.05"),
    ]


def test_rows(page, site):
    shown = page.locator("#rows")
    fill(page, data_path="rows.jsonl")
    press(page, "Show rows")
    expect(shown).to_contain_text(NASTY_SHOWN)
    expect(shown).to_contain_text("<i>a&\\x1b[2J.png")
    assert shown.locator("img").first.evaluate("picture => picture.naturalWidth") == 90
    look(page, "rows")
    page.set_viewport_size({"width": 1400, "height": 500})
    press(page, "Next")
    expect(shown).to_contain_text("rows.jsonl, row 12")
    expect(shown.locator(".vt-title")).to_be_in_viewport()
    page.set_viewport_size(WIDE)

    rows = [{"Foto": "1.png", "Die Frage": "q", "1.50": "" if 1 < n < 12 else "a"} for n in range(20)]
    write_rows(site.folder / "bad.jsonl", rows)
    unfold(page, "All other settings", "Data")
    fill(page, data_path="bad.jsonl", columns="image=Foto, question=Die Frage, answer=1.50")
    press(page, "Show rows")
    expect(shown).to_contain_text("Page 1 of 3")
    expect(shown.locator(".vt-row.vt-bad")).to_have_count(6)
    choose(page, "on_bad_row", "skip")
    press(page, "Next")
    expect(shown).to_contain_text("10 rows have errors. Training skips such rows")
    expect(shown.locator(".vt-row.vt-bad").last).to_contain_text(re.compile("skipped.*row 12", re.DOTALL))
    look(page, "bad-rows")

    write_rows(site.folder / "bad.jsonl", [row | {"1.50": "mended"} for row in rows])
    fill(page, image_folder="pictrs")
    press(page, "Next")
    expect(shown).to_contain_text("mended")
    expect(shown).to_contain_text("image_folder is pictrs, and there is no such file or folder")
    expect(shown.locator("figcaption").first).to_contain_text("pictrs/1.png does not exist")


@pytest.mark.exhaustive
def test_pairs_in_rows(page, site):
    write_rows(
        site.folder / "pairs.jsonl", [{"image": "1.png", "prompt": "q", "chosen": "yes", "rejected": "no"}]
    )
    choose(page, "task", "preference")
    fill(page, data_path="pairs.jsonl")
    press(page, "Show rows")
    expect(page.locator("#rows .vt-pairs")).to_have_text(re.compile(r"chosen\s*yes\s*rejected\s*no"))


def test_boxes_in_rows(page, site):
    Image.new("RGB", (200, 100), "white").save(site.folder / "white.png")
    objects = {"ref": ["cat"], "bbox": [[40, 20, 160, 80]]}
    write_rows(site.folder / "boxes.jsonl", [{"image": "white.png", "objects": objects}])
    fill(page, data_path="boxes.jsonl")
    press(page, "Show rows")
    expect(page.locator("#rows")).to_contain_text("cat")
    look(page, "boxes")
    shown = Image.open(io.BytesIO(page.locator("#rows img").screenshot())).convert("RGB").resize((200, 100))
    red, green, _ = np.asarray(shown, int).transpose(2, 0, 1)
    ys, xs = np.nonzero(green - red > 40)
    assert [xs.min(), ys.min(), xs.max(), ys.max()] == pytest.approx(objects["bbox"][0], abs=3)


@pytest.mark.exhaustive
def test_a_wrong_path_or_model_is_named_at_once(page, site):
    refusal = page.locator("#refusal")
    press(page, "Train")
    expect(refusal).to_contain_text("data_path is empty")
    (site.folder / "data").mkdir()
    (site.folder / "data/train.csv").touch()
    fill(page, model_id="./no/model", data_path="dta/train.csv", output_dir="new")
    press(page, "Train")
    expect(refusal).to_contain_text("model_id is ./no/model, and there is no such file or folder")
    expect(refusal).to_contain_text(
        re.compile("data_path is dta/train.csv.*Did you mean data/train.csv", re.DOTALL)
    )
    look(page, "refused")
    for model, words in (
        ("HuggingFaceTB/SmolVLM-256M-Instruc", "Did you mean HuggingFaceTB/SmolVLM-256M-Instruct?"),
        ("qwen2-vl-2b-instruc", "Did you mean qwen2-vl-2b-instruct?"),
        ("acme/gated", "Accept its terms on the Hub"),
    ):
        fill(page, model_id=model)
        press(page, "Check")
        expect(page.locator("#check")).to_contain_text(words)
    for model in ("acme/failing", "acme/hanging"):  # the model may well be there
        fill(page, model_id=model, data_path=f"{model}.csv")
        press(page, "Check")
        expect(page.locator("#check")).to_contain_text(f"data_path is {model}.csv")
        expect(page.locator("#check")).not_to_contain_text("model_id")
    fill(page, learning_rate=1)
    expect(page.locator("#outdated")).to_contain_text("this has changed: learning_rate")
    assert not list((site.folder / "cache").rglob("*.request"))


def test_the_box_names_the_run_that_the_buttons_act_on(page, site):
    a, b = site.folder / "a", site.folder / "b"
    open_run(page, a)
    expect(field(page, "learning_rate")).to_have_value("0.01")
    expect(page.locator("#run")).to_contain_text("of 2, to epoch")
    with page.expect_popup() as popup:
        page.get_by_role("link", name="report.html").click()
    expect(popup.value.get_by_role("status")).to_have_text("finished")
    popup.value.close()
    look(page, "finished")

    press(page, "Train")
    expect(page.locator("#refusal")).to_contain_text("already holds a finished run")
    expect(page.locator("#refusal")).not_to_contain_text(re.compile("Resume|--"))
    fill(page, output_dir="b")
    expect(page.locator("#refusal")).to_be_hidden()
    expect(field(page, "Open a run")).to_have_value(str(b))
    expect(page.locator("#changes")).to_have_text(
        "The form does not hold this run's settings. Resume puts them there."
    )
    fill(page, num_train_epochs=7)
    expect(page.locator("#changes")).to_contain_text("Resume changes num_train_epochs from 3 to 7.")
    look(page, "changes")
    open_run(page, a)

    page.reload()
    expect(page.locator("#run [role=status]")).to_have_text("finished")


@pytest.mark.exhaustive
def test_the_worst_answers_and_a_comparison(page, site):
    fill(page, output_dir="a")
    tab(page, "Answers")
    expect(page.locator("#answers .vt-row")).to_have_count(12)
    expect(page.locator("#answers img")).to_have_count(12)
    look(page, "answers")
    press(page, "Next")
    expect(page.locator("#answers .vt-row")).to_have_count(2)
    tab(page, "Compare")
    for name in ("a", "other"):
        field(page, "Runs to compare").fill(name)
        page.keyboard.press("Enter")
    expect(page.locator("#comparison")).to_contain_text("On the same 14 held-out answers")
    expect(page.locator("#comparison tr", has_text="learning_rate")).to_have_text(re.compile("0.01.*0.03"))
    look(page, "compared")


@pytest.mark.exhaustive
def test_a_long_run_starts_from_its_first_loss_and_badges_can_be_read(page, site):
    shutil.copytree(site.folder / "a", long := site.folder / "long")
    events = [{"step": step, "epoch": step, "loss": 5.71 / step} for step in range(1, 1000)]
    (long / "metrics.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    open_run(page, long)
    expect(page.locator("#run")).to_contain_text("from 5.71")
    colour = page.locator("#run [role=status]").evaluate("badge => getComputedStyle(badge).color")
    ink = [int(each) / 255 for each in re.findall(r"\d+", colour)]

    def luminance(channels):
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    assert (luminance([0.13 * c + 0.87 * 0.965 for c in ink]) + 0.05) / (luminance(ink) + 0.05) >= 4.5


@pytest.mark.exhaustive
def test_the_form_outlasts_the_server_and_a_password_is_all_that_login_asks(site, tmp_path):
    page, port = site.page, free_port()
    with server(tmp_path, port, XDG_CACHE_HOME=str(tmp_path)) as (address, _):
        page.goto(address)
        page.wait_for_url(re.compile("/$"))
        fill(page, data_path="kept.csv")
        expect(command(page)).to_have_value(re.compile("kept.csv"))
    with server(tmp_path, port, XDG_CACHE_HOME=str(tmp_path), VLMTUNE_PASSWORD="sésame"):
        page.reload()
        for attempt in ("wrong", "sésame"):
            fill(page, Password=attempt)
            look(page, "login")
            press(page, "Log in")
        expect(field(page, "data_path")).to_have_value("kept.csv")
        page.goto("about:blank")
