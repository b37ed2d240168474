"""Time a row and peak memory for one epoch, at the usual number of rows and at ten times as many."""

import argparse
import math
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.measuring import hardware, table
from benchmarks.models import SMOLVLM
from benchmarks.speed import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--data", choices=("questions", "captions"), default="questions")
    options = parser.parse_args()
    lines = []
    for rows in (options.rows, 10 * options.rows):
        with tempfile.TemporaryDirectory() as name:
            workloads.write(Path(name), rows)
            run = measure({"vlmtune": math.inf}, SMOLVLM, Path(name, f"{options.data}.json"), 1, "auto")[
                "vlmtune"
            ]
        once = run["seconds"]["check"] + run["seconds"]["saving"]
        seconds = [f"{each / rows:.3f}" for each in (run["train_seconds"], run["train_seconds"] - once)]
        lines.append([str(rows), *seconds, f"{run['peak_memory'] / 2**30:.2f}"])
    print(f"{hardware()}, {options.data}\n")
    print(table(["Rows", "Seconds a row", "Without the check and saving", "Peak GiB"], lines))


if __name__ == "__main__":
    main()
