"""A real server and a real Chromium, both on 127.0.0.1."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WIDE, NARROW = {"width": 1400, "height": 900}, {"width": 390, "height": 800}
# Markup of every kind that a page or a terminal might obey.
NASTY = '<img src=x onerror="window.obeyed=1"> **bold** ${window.obeyed=1} {{7*7}} $$x$$ \x1b[31mred'
NASTY_SHOWN = NASTY.replace("\x1b", "\\x1b")


@contextmanager
def chromium_page():
    """Fails on leaving if the page asked another host for anything, or obeyed `NASTY`."""
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        page, asked = browser.new_page(viewport=WIDE, reduced_motion="reduce"), []
        page.set_default_timeout(60_000)
        page.on("request", lambda request: asked.append(request.url))
        yield page
        assert not [
            url for url in asked if not url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:"))
        ]
        assert page.evaluate("window.obeyed") is None
        browser.close()


def look(page, name):
    """Nothing may overflow a phone's width. VLMTUNE_SCREENSHOTS names a folder for pictures of each state."""
    folder = os.environ.get("VLMTUNE_SCREENSHOTS")
    for size, label in ((NARROW, "narrow"), (WIDE, "wide")):
        page.set_viewport_size(size)
        page.wait_for_function("document.documentElement.scrollWidth <= innerWidth", timeout=20_000)
        if folder:
            page.screenshot(path=Path(folder, f"{name}-{label}.png"), full_page=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def server(folder, port=None, **environment):
    """Yields the page's address and its process, which leaving interrupts as Ctrl-C in a terminal would."""
    process = subprocess.Popen(
        [sys.executable, "-m", "vlmtune", "ui", "--port", str(port or free_port())],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"} | environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        address = process.stdout.readline().strip()
        assert address.startswith("http://127.0.0.1:")
        yield address, process
    finally:
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.communicate(timeout=60)
        finally:
            process.kill()


def write_data(folder, missing=False):
    rows = []
    for number in range(12):
        colour, name = ("red", "green", "blue")[number % 3], f"{number}.png" if number else "<i>a&\x1b[2J.png"
        Image.new("RGB", (90 + number, 70), colour).save(folder / name)
        rows.append({"image": name, "question": f"what colour is this {number}", "answer": colour})
    rows[0]["answer"] = NASTY
    if missing:
        rows[2]["image"] = "<b>gone.png"
    write_rows(folder / "rows.jsonl", rows)
    return rows


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def field(page, name):
    return page.get_by_label(re.compile(rf"^\s*{name}\b")).first


def fill(page, **values):
    for name, value in values.items():
        field(page, name).fill(str(value))
        page.keyboard.press("Tab")


def choose(page, name, option):
    field(page, name).click()
    page.get_by_role("option", name=str(option), exact=True).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def unfold(page, *names):
    for name in names:
        page.get_by_role("button", name=re.compile(f"^{name}")).click()


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def command(page):
    return page.locator("#command textarea")


def ask(page, prompt, file=None):
    """Gives the seconds from pressing the button to the last answer."""
    tab(page, "Ask")
    if file:
        if (clear := page.get_by_role("button", name="Clear")).count():
            clear.click()
        page.locator("input[type=file]").first.set_input_files(file)
        page.locator(".file-preview", has_text=file.suffix).wait_for()
    page.get_by_role("textbox", name="Question").first.fill(prompt)
    page.evaluate("document.querySelectorAll('.vt-answer').forEach(each => each.className = '')")
    started = time.perf_counter()
    press(page, "Ask both models")
    page.locator("#tuned .vt-answer, #tuned .vt-bad").first.wait_for(state="attached", timeout=100_000)
    return time.perf_counter() - started
