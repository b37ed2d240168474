"""Write scikit-learn's handwritten digits as pictures and two data files: python examples/digits.py FOLDER

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, 1998, CC BY 4.0). Training takes the file's first digits, and the held-out ones are its last.
"""

import json
import sys
from pathlib import Path

from PIL import Image, ImageOps
from sklearn.datasets import load_digits

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

folder, digits = Path(sys.argv[1]), load_digits()
folder.mkdir(parents=True, exist_ok=True)
for split, indices in {"train": range(80), "held_out": range(len(digits.images))[-40:]}.items():
    rows = []
    for index in indices:
        ink = Image.fromarray((255 - digits.images[index] * 255 / 16).astype("uint8"))
        # With a margin, the picture looks like writing on a page rather than a close-up of a blot.
        page = ImageOps.expand(ink.resize((32, 32), Image.Resampling.BICUBIC), 96, "white")
        page.save(folder / f"{index}.png")
        question = {"from": "human", "value": "<image>\nWhich digit is this?"}
        answer = {"from": "gpt", "value": NAMES[digits.target[index]]}
        rows.append({"image": f"{index}.png", "conversations": [question, answer]})
    (folder / f"{split}.json").write_text(json.dumps(rows, indent=1))
