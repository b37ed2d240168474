"""vlmtune, TRL's SFTTrainer and a plain transformers + peft loop, in turn, each in a fresh process."""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.measuring import hardware, matmul_peak, run_module, table
from benchmarks.models import SMOLVLM, SMOLVLM_VIDEO, arithmetic, save_llava
from vlmtune import Settings
from vlmtune.tuning.device import dtype_name, find_device, find_dtype

FRAMES = 2


@dataclass(frozen=True)
class Workload:
    data: str
    epochs: int
    model: str = SMOLVLM


WORKLOADS = {
    "captions-3": Workload("captions", 3),
    "questions-3": Workload("questions", 3),
    "captions-1": Workload("captions", 1),
    "llava-captions-1": Workload("captions", 1, "llava"),
    "llava-questions-1": Workload("questions", 1, "llava"),
    "videos-3": Workload("videos", 3, SMOLVLM_VIDEO),
}


def measure(tool: str, model: str, data: Path, epochs: int, dtype: str, scratch: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        arguments: list[object] = [
            "benchmarks.baselines",
            tool,
            model,
            data,
            folder / "run",
            epochs,
            dtype,
            FRAMES,
        ]
        if tool == "vlmtune":
            arguments = [
                "vlmtune",
                "train",
                "--model_id",
                model,
                "--data_path",
                data,
                "--output_dir",
                folder / "run",
            ]
            arguments += [
                "--num_train_epochs",
                epochs,
                "--max_image_size",
                512,
                "--num_frames",
                FRAMES,
                "--dtype",
                dtype,
            ]
        usage = run_module(arguments, folder / "cache", folder / "log")
        summary = json.loads((folder / "run" / "summary.json").read_text())
    peak = summary["peak_memory"] if torch.cuda.is_available() else usage.peak_bytes
    return summary | {"process_seconds": usage.seconds, "peak_memory": peak}


def describe(runs: list[dict[str, Any]]) -> str:
    if not runs:
        return "no video support"
    times = [run["train_seconds"] for run in runs]
    spread = f" ({min(times):.0f}-{max(times):.0f})" if len(runs) > 1 else ""
    process, memory = middle(runs, "process_seconds"), middle(runs, "peak_memory") / 2**30
    return f"{median(times):.1f}{spread} / {process:.0f} / {memory:.1f}"


def middle(runs: list[dict[str, Any]], name: str) -> float:
    return median(run[name] for run in runs)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument(
        "--llava", type=int, nargs=2, default=(4096, 8) if on_gpu else (768, 8), metavar=("WIDTH", "LAYERS")
    )
    fastest = dtype_name(find_dtype(Settings(), find_device(Settings())))
    parser.add_argument(
        "--dtype", default=fastest, help="for all three tools; by default the machine's fastest"
    )
    options = parser.parse_args()

    peak = matmul_peak(getattr(torch, options.dtype))
    print(
        f"{hardware()}, {options.dtype}, matmul peak {peak / 1e9:.0f} GFLOP/s, {options.repeats} runs each."
    )
    print("Each tool's cell is: seconds of training (range) / seconds of the whole process / peak GiB.\n")
    print(table(["Workload", "vlmtune", "plain loop", "TRL", "Speed", "Memory", "Share of matmul peak"], []))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch, options.rows)
        workloads.write_videos(scratch, options.rows // 5)
        llava = str(save_llava(scratch / "llava", *options.llava))
        for title in options.workloads:
            workload = WORKLOADS[title]
            model, data = (
                llava if workload.model == "llava" else workload.model,
                scratch / f"{workload.data}.json",
            )
            runs: dict[str, list[dict[str, Any]]] = {"vlmtune": [], "plain": [], "trl": []}
            for _ in range(options.repeats):
                for tool in runs:
                    if (tool, workload.data) != ("trl", "videos"):
                        runs[tool].append(measure(tool, model, data, workload.epochs, options.dtype, scratch))
            ours, peers = runs["vlmtune"], [runs[tool] for tool in ("plain", "trl") if runs[tool]]
            seconds, work = middle(ours, "train_seconds"), ours[0]["work"]
            pictures = work["tower_runs"] * (FRAMES if workload.data == "videos" else 1)
            cells = [
                f"{min(middle(peer, 'train_seconds') for peer in peers) / seconds:.2f}x",
                f"{middle(ours, 'peak_memory') / min(middle(peer, 'peak_memory') for peer in peers):.2f}x",
                f"{arithmetic(model, work['tokens_computed'], pictures) / seconds / peak:.0%}",
            ]
            print(f"| {' | '.join([title, *map(describe, runs.values()), *cells])} |", flush=True)


if __name__ == "__main__":
    main()
