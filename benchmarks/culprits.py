"""Labelled cases under `vlmtune doctor --verify`, each as a copy in a process of its own."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.diagnosis.cases import Case, read


def examine(case: Case, folder: Path) -> list[dict]:
    script, reports = case.copy_to(folder), folder.with_suffix(".jsonl")
    ranks = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={case.ranks}"] * (
        case.ranks > 1
    )
    command = [sys.executable, *ranks, "-m", "vlmtune", "doctor", "--verify", "--json", reports, script]
    subprocess.run(command, cwd=folder, capture_output=True, timeout=600)
    return list(map(json.loads, reports.read_text().splitlines())) if reports.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each has a cases.json")
    for answers in (folder.resolve() / "cases.json" for folder in parser.parse_args().folders):
        counts: Counter[str] = Counter()
        for case in read(answers):
            with tempfile.TemporaryDirectory() as name:
                (folder := Path(name, "case")).mkdir()
                reports = examine(case, folder)
            if case.fails:
                is_right = bool(reports) and all(case.is_answered_by(each, folder) for each in reports)
                counts.update(failing=1, right=is_right, verified=any(each["verified"] for each in reports))
            else:
                counts.update(healthy=1, left_alone=(is_right := not reports))
            found = [(each["kind"], each["culprit"], each["verified"]) for each in reports]
            print("right" if is_right else "WRONG", case.name, found, flush=True)
        print(answers.parent.name, dict(counts), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
