"""The page's first question and later ones, in Chromium, on a tuned SmolVLM."""

import os
import tempfile
from pathlib import Path

import vlmtune
from benchmarks import workloads
from benchmarks.measuring import hardware
from benchmarks.models import SMOLVLM
from tests.ui.browser import ask, chromium_page, fill, server, unfold

QUESTIONS = {
    "first": ("What is in the picture?", "8.jpg"),
    "second, about the same picture": ("Describe its colours in detail.", None),
    "third, about a new one": ("What is in the picture?", "9.jpg"),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), []
        workloads.write(folder, rows=10)
        settings = {"model_id": SMOLVLM, "max_image_size": 512, "max_steps": 1}
        vlmtune.train(data_path=folder / "questions.json", output_dir=folder / "run", **settings)
        with chromium_page() as page, server(folder, OMP_NUM_THREADS=str(os.cpu_count())) as (address, _):
            page.goto(address)
            page.wait_for_url("**/")
            unfold(page, "All other settings", "Saving, evaluation")
            fill(page, output_dir="run", max_new_tokens=16)
            print(hardware())
            for title, (question, picture) in QUESTIONS.items():
                seconds.append(ask(page, question, picture and folder / picture))
                assert page.locator("#tuned .vt-answer").count()
                print(f"{title}: {seconds[-1]:.1f} s, {seconds[-1] / seconds[0]:.2f}x")


if __name__ == "__main__":
    main()
