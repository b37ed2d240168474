"""The grounding demo: drawn clips of moving shapes, and a small TubeDETR that starts from random weights.

A sentence such as "green pillar after sunrise" picks one shape and one stretch of time.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, RobertaConfig

from vlmtune.architectures.tubedetr import TubeDetrConfig, TubeDetrModel, TubeDetrProcessor
from vlmtune.console import progress
from vlmtune.tasks.grounding.drawing import write_video
from vlmtune.workflows.quiet import quiet_libraries

SIDE, FRAMES, FPS = 96, 8, 4
# Each shape's colour, and its usual width and height.
SHAPES = {
    "red bar": ((240, 30, 30), (44, 22)),
    "green pillar": ((30, 220, 50), (22, 44)),
    "blue ball": ((40, 70, 255), (32, 32)),
}
TRAINING_CLIPS, HELD_OUT_CLIPS = 600, 24
SETTINGS = {
    "task": "grounding",
    "max_steps": 1000,
    "per_device_train_batch_size": 16,
    "learning_rate": 1e-3,
    "warmup_ratio": 0.05,
    # Random word vectors already tell these few words apart.
    "language_tuning": "frozen",
    "augment": False,
    "group_by_image": True,
    "dtype": "float32",
    "save_strategy": "no",
    "logging_steps": 50,
    "max_grad_norm": 1.0,
    "weight_decay": 0.0,
}


def draw(folder: Path) -> dict[str, Any]:
    """Write the clips and the untrained model into `folder`, and return the settings of the run."""
    random = np.random.default_rng(0)
    # Clips with fewer shapes teach the model to find one before it must choose. Held-out clips have all.
    counts = [1 + number % len(SHAPES) for number in range(TRAINING_CLIPS)] + [len(SHAPES)] * HELD_OUT_CLIPS
    clips = []
    with progress("Drawing clips", len(counts)) as advance:
        for number, count in enumerate(counts):
            clips.append(write_clip(folder, f"clips/{number}.mp4", count, random))
            advance(1)
    training, held_out = (
        [row for clip in part for row in clip] for part in (clips[:TRAINING_CLIPS], clips[TRAINING_CLIPS:])
    )
    sentences = random.permutation([row["sentence"] for row in held_out]).tolist()
    swapped = [row | {"sentence": sentence} for row, sentence in zip(held_out, sentences, strict=True)]
    for name, rows in (("train", training), ("held-out", held_out), ("swapped", swapped)):
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )
    write_model(folder / "untrained")
    return SETTINGS | {
        "model_id": str(folder / "untrained"),
        "data_path": str(folder / "train.jsonl"),
        "eval_data_path": str(folder / "held-out.jsonl"),
    }


def write_clip(
    folder: Path, name: str, shape_count: int, random: np.random.Generator
) -> list[dict[str, Any]]:
    """Shapes cross a backdrop that brightens, most of all at sunrise. Returns the clip's rows."""
    sunrise = int(random.integers(3, FRAMES - 2))
    light = np.concatenate([np.linspace(0, 25, sunrise), np.linspace(45, 70, FRAMES - sunrise)])
    across, down = np.meshgrid(*[np.linspace(0, 90, SIDE)] * 2)
    backdrop = np.stack([across, down, np.full_like(across, 45)], axis=-1)
    frames = [Image.fromarray((backdrop + level).astype(np.uint8)) for level in light]

    rows = []
    for shape in random.permutation(list(SHAPES))[:shape_count].tolist():
        color, usual_size = SHAPES[shape]
        size = np.round(np.multiply(usual_size, random.uniform(0.9, 1.1)))
        origin, goal = random.uniform(0, SIDE - size, (2, 2))
        boxes = [[*place, *size] for place in np.linspace(origin, (origin + goal) / 2, FRAMES).round()]
        for frame, (x, y, width, height) in zip(frames, boxes, strict=True):
            pen = ImageDraw.Draw(frame)
            (pen.ellipse if "ball" in shape else pen.rectangle)((x, y, x + width - 1, y + height - 1), color)
        for when, start, end in (("before", 0, sunrise), ("after", sunrise, FRAMES)):
            row = {"video": name, "sentence": f"{shape} {when} sunrise", "start": start, "end": end}
            rows.append(row | {"boxes": np.array(boxes[start:end], dtype=int).tolist()})
    write_video(frames, FPS, folder / name)
    return rows


@quiet_libraries()
def write_model(folder: Path) -> None:
    words = ["<s>", "<pad>", "</s>", "<unk>", *" ".join(SHAPES).split(), "before", "after", "sunrise"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>")
    TubeDetrProcessor(wrapped, resolution=32, fps=FPS).save_pretrained(folder)

    text_config = RobertaConfig(
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=34,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    config = TubeDetrConfig(
        text_config=text_config,
        backbone_config={"block": "BasicBlock", "layers": [1, 1], "planes": [16, 32], "stem_channels": 16},
        train_stem=True,
        hidden_dim=64,
        dim_feedforward=128,
        enc_layers=1,
        dec_layers=2,
        stride=2,
        dropout=0.0,
        head_dropout=0.0,
        sted_loss_coef=3.0,
    )
    torch.manual_seed(0)
    TubeDetrModel(config).save_pretrained(folder)
