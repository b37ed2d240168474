"""The loss curves of the fast and the plain path, on the real model in bfloat16."""

import argparse
import json
import tempfile
from pathlib import Path

import vlmtune
from benchmarks import workloads
from benchmarks.measuring import table
from benchmarks.models import SMOLVLM


def losses(data: Path, fast: bool, steps: int, size: int) -> list[float]:
    run = data.parent / f"fast-{fast}"
    settings = {"max_steps": steps, "max_image_size": size, "per_device_train_batch_size": 4}
    vlmtune.train(
        model_id=SMOLVLM,
        data_path=data,
        output_dir=run,
        dtype="bfloat16",
        learning_rate=1e-3,
        fast=fast,
        **settings,
    )
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--max_image_size", type=int, default=128)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        workloads.write(Path(name))
        data = Path(name, "questions.json")
        curves = [losses(data, fast, options.steps, options.max_image_size) for fast in (True, False)]
    rows = [
        [str(step), f"{fast:.3f}", f"{plain:.3f}", f"{abs(fast / plain - 1):.1%}"]
        for step, (fast, plain) in enumerate(zip(*curves, strict=True), 1)
    ]
    print(table(["Step", "Fast", "Plain", "Apart"], rows))


if __name__ == "__main__":
    main()
