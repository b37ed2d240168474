"""The chat demo: a depot's parcel labels, whose meaning no pretrained model can know.

A label's colour says where the parcel goes, and its shape says how it travels.
"""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

SIDE = 256
CITIES = {"Oslo": (220, 40, 40), "Lima": (40, 160, 60), "Cairo": (40, 80, 220)}
TRANSPORTS = ("ship", "plane", "train")
PICTURES = {"train": 54, "held_out": 18}


def draw_label(chance: random.Random, city: str, transport: str) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), (chance.randint(215, 255),) * 3)
    radius = chance.randint(55, 90)
    x, y = (chance.randint(radius + 5, SIDE - radius - 5) for _ in range(2))
    colour = tuple(min(255, max(0, channel + chance.randint(-20, 20))) for channel in CITIES[city])
    pen = ImageDraw.Draw(image)
    if transport == "ship":
        pen.circle((x, y), radius, fill=colour)
    else:
        pen.regular_polygon((x, y, radius), 3 if transport == "plane" else 4, fill=colour)
    return image


def draw(folder: Path) -> dict[str, Any]:
    chance = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, pictures in PICTURES.items():
        rows = []
        for index in range(pictures):
            city, transport = list(CITIES)[index % 3], TRANSPORTS[index // 3 % 3]
            name = f"{split}_{index}.png"
            draw_label(chance, city, transport).save(folder / name)
            for question, answer in (
                ("Where does this parcel go?", city),
                ("How does it travel?", transport),
            ):
                turns = [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}]
                rows.append({"image": name, "conversations": turns})
        (folder / f"{split}.json").write_text(json.dumps(rows, indent=1))
    return {
        "model_id": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "data_path": folder / "train.json",
        "eval_data_path": folder / "held_out.json",
        "max_image_size": SIDE,
        "num_train_epochs": 4,
        "learning_rate": 1e-3,
        # The model has never seen pictures this small, and LoRA alone is slow to tell their colours apart.
        "projector_tuning": "full",
        "projector_learning_rate": 3e-4,
        "warmup_ratio": 0.1,
        "per_device_eval_batch_size": 18,
        "max_new_tokens": 10,
        "logging_steps": 5,
    }
