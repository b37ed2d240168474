"""The report of folders that no model wrote: whole, damaged, huge and hostile."""

import json
import shutil

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.report.pages import Page
from tests.ui.browser import NASTY, NASTY_SHOWN
from vlmtune.report import run_report
from vlmtune.report.curves import MOST_POINTS, MetricsReader
from vlmtune.report.run_files import RunFiles
from vlmtune.report.run_page import run_fragment
from vlmtune.report.run_report import keep_current

FILES = ("run.yaml", "metrics.jsonl", "check.json", "summary.json", "predictions.jsonl")


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def events(losses, first=1):
    shared = {"learning_rate": 1e-4, "grad_norm": 2.0, "rows": 8, "seconds": 0.5}
    return [{"step": n, "epoch": n / 10, "loss": loss, **shared} for n, loss in enumerate(losses, first)]


def write_run(folder, text="plain", losses=(4.0, 2.0, 1.0, 0.0)):
    folder.mkdir(exist_ok=True)
    Image.new("RGB", (400, 300), "red").save(picture := folder / f"{text}.png")
    finding = {
        "code": "some-code",
        "severity": "warning",
        "file": text,
        "row": 3,
        "message": text,
        "fix": text,
    }
    said = dict.fromkeys(("file", "question", "truth", "base", "answer"), text)
    summary = {"steps": 4, "train_seconds": 7, "before": {"exact_match": 0.25}, "after": {"exact_match": 0.5}}
    contents = (
        yaml.safe_dump({"model_id": text, "system_prompt": text, "num_train_epochs": 1.0}),
        lines(events(losses)),
        json.dumps({"rows": 9, "findings": [finding]}),
        json.dumps(summary | {"seconds": {"tower": 3}}),
        lines([said | {"row": 1, "images": [str(picture)], "videos": []}]),
    )
    for name, content in zip(FILES, contents, strict=True):
        (folder / name).write_text(content)
    return folder


def report_of(folder):
    with keep_current(folder):
        pass
    return Page(folder / "report.html")


def test_it_shows_every_file(tmp_path):
    page = report_of(write_run(tmp_path))
    for expected in ("finished", "25.0% → 50.0%", "Vision tower 3.0 s", "plain, row 3", "16.0 rows a second"):
        assert expected in page.text
    assert page.lines[0] == [(25, 0), (50, 50), (75, 75), (100, 100)]
    [picture] = page.pictures
    assert picture.size == (256, 192) and picture.getpixel((9, 9))[0] > 240


def test_markup_stays_text(tmp_path):
    plain = report_of(write_run(tmp_path / "plain"))
    page = report_of(folder := write_run(tmp_path / NASTY, NASTY))
    assert [tag for tag, _ in page.tags] == [tag for tag, _ in plain.tags]
    assert page.text == plain.text.replace("plain", NASTY_SHOWN).replace(
        *(p.text[-40:] for p in (plain, page))
    )
    card = (folder / "README.md").read_text()
    assert "\x1b" not in card and "\\<img" in card and "**" not in card
    assert "<img" not in card.replace("\\<", "")


@settings(max_examples=20)
@given(st.sampled_from(FILES), st.floats(0, 1) | st.none())
def test_any_file_may_be_absent_or_cut_short(tmp_path_factory, name, share):
    folder = write_run(tmp_path_factory.mktemp("run"))
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if share is not None:
        (folder / name).write_bytes(content[: int(share * len(content))])
    text = report_of(folder).text
    assert ("Gradient norm" if name != "metrics.jsonl" else "Held-out scores") in text


@example([-1e16])
@given(st.lists(st.floats() | st.none() | st.text(max_size=2), max_size=6))
def test_any_numbers_are_drawn_inside_the_chart(tmp_path_factory, losses):
    folder = tmp_path_factory.mktemp("run")
    (folder / "metrics.jsonl").write_text(lines(events(losses)))
    (folder / "page").write_text(run_fragment(RunFiles(folder).read(), "training"))
    assert all(0 <= x <= 100 and 0 <= y <= 100 for line in Page(folder / "page").lines for x, y in line)


@pytest.mark.parametrize("steps", [50_000, pytest.param(1_000_000, marks=pytest.mark.exhaustive)])
def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path, steps):
    losses = [1.0] * steps
    losses[steps // 4] = 50.0
    page = report_of(write_run(tmp_path, losses=losses))
    assert (tmp_path / "report.html").stat().st_size < 80_000
    assert len(page.lines[0]) <= MOST_POINTS
    band = [tuple(map(float, point.split(","))) for point in page.all("polygon")[0]["points"].split()]
    assert [x for x, y in band if y == 0] == [pytest.approx(25, abs=0.5)]


def test_reading_follows_a_file_that_grows_and_is_cut_back(tmp_path):
    reader = MetricsReader(path := tmp_path / "metrics.jsonl")
    whole = lines(events([3, 2, 1]))
    for text, expected in (
        (whole[:-9], [3, 2]),
        (whole, [3, 2, 1]),
        (lines(events([3, 7, 8, 9])), [3, 7, 8, 9]),
    ):
        path.write_text(text)
        assert [point.mean for point in reader.read().curves["loss"].points] == expected


def test_a_damaged_line_costs_only_itself(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text(
        lines(events([3])) + '{"ste\n\n[]\n' + lines(events([1], 2))
    )
    history = MetricsReader(path).read()
    assert [(point.step, point.mean) for point in history.curves["loss"].points] == [(1, 3), (2, 1)]
    assert (history.step, history.epoch, history.rows, history.seconds) == (2, 0.2, 16, 1)


def test_it_is_rewritten_now_and_then(tmp_path, monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(run_report, "monotonic", lambda: clock[0])
    shown = []
    with keep_current(tmp_path) as follow:
        for event in events([5, 4, 3, 2]):
            with (tmp_path / "metrics.jsonl").open("a") as file:
                file.write(lines([event]))
            follow(event)
            clock[0] += 6
            shown.append(len(Page(tmp_path / "report.html").lines[0]))
        assert any(each.get("http-equiv") == "refresh" for each in Page(tmp_path / "report.html").all("meta"))
    assert shown == [1, 1, 1, 4]
    assert "refresh" not in (tmp_path / "report.html").read_text()


def test_a_failure_is_shown_and_passed_on(tmp_path):
    with pytest.raises(ZeroDivisionError), keep_current(tmp_path):
        raise ZeroDivisionError("no <b>luck")
    assert "unfinished no <b>luck" in Page(tmp_path / "report.html").text
    assert "has not finished" in (tmp_path / "README.md").read_text()


def test_a_report_that_cannot_be_written_is_one_note(tmp_path, capfd):
    with keep_current(folder := write_run(tmp_path / "run")) as follow:
        shutil.rmtree(folder)
        follow({"step": 1})
    assert capfd.readouterr().err.count("does not affect the run") == 1


def test_only_an_untouched_card_is_replaced(tmp_path):
    report_of(tmp_path)
    report_of(write_run(tmp_path))
    card = tmp_path / "README.md"
    ours = card.read_bytes()
    assert b"| Exact match | 25.0% | 50.0% |" in ours
    for theirs in (b"# Mine\n", b"", b"caf\xe9", ours + b"More.\n", ours.replace(b"Scores", b"Results")):
        card.write_bytes(theirs)
        report_of(tmp_path)
        assert card.read_bytes() == theirs
