"""Write clips of a moving ball and two data files: python examples/motion.py FOLDER

Each clip also appears played backwards, with the opposite answer, so no single frame can tell the direction.
"""

import json
import random
import sys
from pathlib import Path

import av
from PIL import Image, ImageDraw

SIDE, RADIUS = 128, 18


def write_clip(path: Path, frames: list[Image.Image]) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=1, width=SIDE, height=SIDE, pix_fmt="yuv420p")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


folder, chance = Path(sys.argv[1]), random.Random(0)
folder.mkdir(parents=True, exist_ok=True)
for split, paths in {"train": 32, "held_out": 20}.items():
    rows = []
    for index in range(paths):
        start, end = chance.randint(RADIUS, 40), chance.randint(SIDE - 40, SIDE - RADIUS)
        height, colour = (
            chance.randint(RADIUS, SIDE - RADIUS),
            tuple(chance.randint(0, 160) for _ in range(3)),
        )
        frames = [Image.new("RGB", (SIDE, SIDE), "white") for _ in range(2)]
        for frame, x in zip(frames, (start, end), strict=True):
            ImageDraw.Draw(frame).circle((x, height), RADIUS, fill=colour)
        for answer, order in (("right", frames), ("left", frames[::-1])):
            write_clip(folder / f"{split}_{index}_{answer}.mp4", order)
            turns = [{"from": "human", "value": "<video>\nLeft or right?"}, {"from": "gpt", "value": answer}]
            rows.append({"video": f"{split}_{index}_{answer}.mp4", "conversations": turns})
    (folder / f"{split}.json").write_text(json.dumps(rows, indent=1))
