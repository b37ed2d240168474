"""Starts the doctor in an interpreter that has no vlmtune: `python standalone.py ARGUMENTS`."""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.stderr.write("vlmtune doctor: --python needs Python 3.9 or later.\n")
        sys.exit(2)
    # The package is loaded by its path, so that nothing else of vlmtune's environment becomes importable.
    spec = importlib.util.spec_from_file_location("_vlmtune_doctor", Path(__file__).with_name("__init__.py"))
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.exit(importlib.import_module(spec.name + ".command").main(sys.argv[1:]))
