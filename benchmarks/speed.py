"""vlmtune, TRL's SFTTrainer and a plain transformers + peft loop, in turn, each in a fresh process."""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.measuring import hardware, table
from benchmarks.models import SMOLVLM, SMOLVLM_VIDEO, arithmetic, save_llava, save_qwen3_5
from benchmarks.turns import Runner, run_in_turns
from vlmtune import Settings
from vlmtune.tuning.device import dtype_name, find_device, find_dtype
from vlmtune.tuning.lean_linear import product

FRAMES = 2
SECONDS_A_TURN = 4
RANDOM_MODELS = {"llava": save_llava, "qwen3.5": save_qwen3_5}

Summary = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    data: str
    epochs: int
    # The speed-up aimed at. Turns are in this proportion, so that the tools finish at about the same time.
    target: float
    model: str = SMOLVLM


WORKLOADS = {
    "captions-3": Workload("captions", 3, 3),
    "questions-3": Workload("questions", 3, 8),
    "captions-1": Workload("captions", 1, 1.5),
    "llava-captions-1": Workload("captions", 1, 1.2, "llava"),
    "llava-questions-1": Workload("questions", 1, 3, "llava"),
    "qwen3.5-questions-1": Workload("questions", 1, 3, "qwen3.5"),
    "videos-3": Workload("videos", 3, 2.5, SMOLVLM_VIDEO),
}


def command(tool: str, model: str, data: Path, epochs: int, dtype: str, run: Path) -> list[object]:
    if tool != "vlmtune":
        return ["benchmarks.baselines", tool, model, data, run, epochs, dtype, FRAMES]
    settings = {"model_id": model, "data_path": data, "output_dir": run, "num_train_epochs": epochs}
    settings |= {"max_image_size": 512, "num_frames": FRAMES, "dtype": dtype}
    return ["vlmtune", "train", *(f"--{name}={value}" for name, value in settings.items())]


def measure(turns: dict[str, float], model: str, data: Path, epochs: int, dtype: str) -> dict[str, Summary]:
    return measure_commands(turns, lambda tool, run: command(tool, model, data, epochs, dtype, run))


def measure_commands(
    turns: dict[str, float], command_of: Callable[[str, Path], list[object]]
) -> dict[str, Summary]:
    """`turns` gives each tool's seconds at a time. With infinite ones, the tools run one after another."""
    with tempfile.TemporaryDirectory() as name:
        folder, summaries = Path(name), {}
        runners = {
            tool: Runner(
                command_of(tool, folder / tool),
                folder / f"{tool}-cache",
                folder / f"{tool}.log",
                turn,
            )
            for tool, turn in turns.items()
        }
        run_in_turns(list(runners.values()))
        for tool, runner in runners.items():
            assert runner.usage
            file = folder / tool / "summary.json"
            summary, finished = json.loads(file.read_text()), file.stat().st_mtime
            summaries[tool] = summary | {
                # A tool's own clock runs on while the others have their turns.
                "train_seconds": runner.seconds_between(finished - summary["train_seconds"], finished),
                "process_seconds": runner.usage.seconds,
                "peak_memory": summary["peak_memory"]
                if torch.cuda.is_available()
                else runner.usage.peak_bytes,
            }
    return summaries


@cache
def _one_epoch(tool: str, model: str, data: Path, dtype: str) -> Summary:
    return measure({tool: math.inf}, model, data, 1, dtype)[tool]


def briefly(turns: dict[str, float], model: str, data: Path, epochs: int, dtype: str) -> dict[str, Summary]:
    """Each baseline runs once for each data set, and its seconds of training are multiplied by `epochs`."""
    summaries = measure({"vlmtune": math.inf}, model, data, epochs, dtype)
    for tool in turns.keys() - summaries.keys():
        one = _one_epoch(tool, model, data, dtype)
        more = one["train_seconds"] * (epochs - 1)
        summaries[tool] = one | {name: one[name] + more for name in ("train_seconds", "process_seconds")}
    return summaries


def matmul_peak(dtype: torch.dtype) -> float:
    """Operations a second in the best of a few large matrix products, by the faster library."""
    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 1200)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    times = []
    for _ in range(30):
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def describe(runs: list[Summary]) -> str:
    if not runs:
        return "not run"
    times = [run["train_seconds"] for run in runs]
    spread = f" ({min(times):.0f}-{max(times):.0f})" if len(runs) > 1 else ""
    process, memory = middle(runs, "process_seconds"), middle(runs, "peak_memory") / 2**30
    return f"{median(times):.1f}{spread} / {process:.0f} / {memory:.1f}"


def middle(runs: list[Summary], name: str) -> float:
    return median(run[name] for run in runs)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--interleave", action="store_true", help="for a shared CPU: take turns of a few seconds"
    )
    parser.add_argument("--no_trl", action="store_true", help="leave TRL out; it takes no videos in any case")
    parser.add_argument(
        "--brief", action="store_true", help="the baselines, whose epochs are all alike, run only one"
    )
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
    print(f"{hardware()}, {options.dtype}, matmul peak {peak / 1e9:.0f} GFLOP/s, repeats: {options.repeats}.")
    print("Each tool's cell is: seconds of training (range) / seconds of the whole process / peak GiB.\n")
    print(table(["Workload", "vlmtune", "plain loop", "TRL", "Speed", "Memory", "Share of matmul peak"], []))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch, options.rows)
        if any(WORKLOADS[title].data == "videos" for title in options.workloads):
            workloads.write_videos(scratch, options.rows)
        for title in options.workloads:
            workload = WORKLOADS[title]
            model, data = workload.model, scratch / f"{workload.data}.json"
            if save := RANDOM_MODELS.get(model):
                model = str(save(scratch / model, *options.llava))
            runs: dict[str, list[Summary]] = {"vlmtune": [], "plain": [], "trl": []}
            turn = SECONDS_A_TURN if options.interleave else math.inf
            turns = {"vlmtune": turn / workload.target, "plain": turn}
            turns |= {} if options.no_trl or workload.data == "videos" else {"trl": turn}
            for _ in range(options.repeats):
                found = (briefly if options.brief else measure)(
                    turns, model, data, workload.epochs, options.dtype
                )
                for tool, summary in found.items():
                    runs[tool].append(summary)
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
