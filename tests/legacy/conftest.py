import json

import pytest
from PIL import Image

from tests.architectures.checkpoints import NAMES, write_checkpoint
from tests.families.rows import row
from tests.media.films import write_film

COLOURS = {"red": (60, 40), "green": (40, 90), "blue": (50, 50)}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {name: str(write_checkpoint(name, tmp_path_factory.mktemp(name))) for name in NAMES}


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """For each model a data file with every sort of row that it takes, and `texts` for denoising."""
    folder = tmp_path_factory.mktemp("rows")
    for colour, size in COLOURS.items():
        Image.new("RGB", size, colour).save(folder / f"{colour}.png")
    write_film(folder / "long.mp4", count=12)
    write_film(folder / "short.mp4", count=3)
    words = [
        row("What colour is the sky?", "blue"),
        row("What colour is the sky?", "blue", "And the grass?", "green"),
        row("What colour is the sky?", "blue", "And blood, which is not grass?", "red"),
    ]
    pictures = [
        *(row("<image>\nWhat colour?", colour, image=f"{colour}.png") for colour in COLOURS),
        row("<image>\nIs it blue?", "no", "And <image> this?", "yes", image=["red.png", "blue.png"]),
        row("<image><image>Which is first?", "green", image=["green.png", "red.png"]),
    ]
    clips = [
        row("<video>\nIs it long?", "yes", video="long.mp4"),
        row("<video>\nIs it long?", "no", video="short.mp4"),
        row("<video><image><video>Which?", "red", video=["short.mp4", "long.mp4"], image="red.png"),
    ]
    files = {
        "mpt": words,
        "phi3v": words[1:2] + pictures,
        "qwen-vl": words[1:2] + pictures,
        "mplug-owl": words[1:2] + pictures[2:] + clips,
        "clips": clips,
        "texts": [
            {"text": f"The {colour} picture is a polite answer to the user's questions."}
            for colour in COLOURS
        ],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return {name: folder / f"{name}.jsonl" for name in files}
