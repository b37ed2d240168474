"""`vlmtune ... | head` ends quietly."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "arguments",
    [["--version"], ["models"], ["convert", "rows.jsonl"], ["doctor", "--json", "out", "--log", "error.txt"]],
)
def test_a_reader_that_has_left_causes_no_traceback(arguments, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "Why?", "answer": "So."}\n')
    (tmp_path / "error.txt").write_text("RuntimeError: Trying to backward through the graph a second time\n")
    reader, writer = os.pipe()
    os.close(reader)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with os.fdopen(writer, "wb") as pipe:
        ended = subprocess.run(
            [sys.executable, "-m", "vlmtune", *arguments],
            stdout=pipe,
            stderr=subprocess.PIPE,
            cwd=tmp_path,
            env=buffered,
            check=False,
        )
    # rich, which prints the table of models, ends the process itself, with 1.
    assert (ended.returncode, ended.stderr) == (int(arguments == ["models"]), b"")
    assert (tmp_path / "out").exists() == ("--json" in arguments)
