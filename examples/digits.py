"""Write scikit-learn's handwritten digits as pictures and two data files: python examples/digits.py FOLDER

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, 1998, CC BY 4.0). The held-out digits are the file's last, far from the training ones.
"""

import json
import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
digits = load_digits()
for split, indices in {
    "train": range(400),
    "held_out": range(len(digits.images) - 100, len(digits.images)),
}.items():
    rows = []
    for index in indices:
        ink = (255 - digits.images[index] * 255 / 16).astype("uint8")
        Image.fromarray(ink).resize((64, 64), Image.Resampling.BICUBIC).save(folder / f"{index}.png")
        question = {"from": "human", "value": "<image>\nWhich digit is this?"}
        rows.append(
            {
                "image": f"{index}.png",
                "conversations": [question, {"from": "gpt", "value": str(digits.target[index])}],
            }
        )
    (folder / f"{split}.json").write_text(json.dumps(rows, indent=1))
