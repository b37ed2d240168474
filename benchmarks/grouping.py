"""Held-out accuracy with the rows of a picture in one step, and with a plain shuffle, on the real model."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageDraw

import vlmtune
from benchmarks.measuring import table
from benchmarks.models import SMOLVLM
from benchmarks.workloads import row

SIDE = 256
COLOURS = {"Oslo": "red", "Lima": "green", "Cairo": "blue"}
CORNERS = {"ship": 3, "plane": 4, "train": 60}
PLACES = {"Monday": 0.27, "Friday": 0.73}
GROUNDS = {"yes": "white", "no": "black"}
# Each answer stands for one property of the picture, by a code that the model has to learn.
QUESTIONS = {"Where to?": COLOURS, "By what?": CORNERS, "Which day?": PLACES, "Is it paid?": GROUNDS}


def write_split(folder: Path, split: str, pictures: int) -> Path:
    chance, rows = random.Random(split), []
    for index in range(pictures):
        answers = city, transport, day, paid = [chance.choice(list(code)) for code in QUESTIONS.values()]
        image = Image.new("RGB", (SIDE, SIDE), GROUNDS[paid])
        circle = (PLACES[day] * SIDE, chance.uniform(0.3, 0.7) * SIDE, chance.uniform(0.18, 0.25) * SIDE)
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[transport], fill=COLOURS[city])
        image.save(folder / f"{split}{index}.png")
        rows += [row("image", f"{split}{index}.png", *pair) for pair in zip(QUESTIONS, answers, strict=True)]
    (folder / f"{split}.json").write_text(json.dumps(rows))
    return folder / f"{split}.json"


def accuracy(training: Path, held_out: Path, grouped: bool, seed: int, epochs: float) -> float:
    run = vlmtune.train(
        model_id=SMOLVLM,
        data_path=training,
        output_dir=training.parent / f"{grouped}-{seed}",
        max_image_size=SIDE,
        num_train_epochs=epochs,
        learning_rate=1e-3,
        warmup_ratio=0.1,
        projector_tuning="full",
        projector_learning_rate=3e-4,
        group_by_image=grouped,
        seed=seed,
        save_strategy="no",
    ).output_dir
    result = vlmtune.evaluate(run, held_out, base=False, max_new_tokens=4, per_device_eval_batch_size=40)
    return result.scores["exact_match"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--pictures", type=int, default=40)
    parser.add_argument("--epochs", type=float, default=3)
    options = parser.parse_args()
    print(table(["Order", *(f"Seed {seed}" for seed in options.seeds), "Mean"], []))
    with tempfile.TemporaryDirectory() as name:
        data = write_split(Path(name), "train", options.pictures), write_split(Path(name), "held_out", 30)
        for title, grouped in (("Grouped by picture", True), ("Plain shuffle", False)):
            scores = [accuracy(*data, grouped, seed, options.epochs) for seed in options.seeds]
            print(
                f"| {title} | {' | '.join(f'{each:.1%}' for each in [*scores, fmean(scores)])} |", flush=True
            )


if __name__ == "__main__":
    main()
