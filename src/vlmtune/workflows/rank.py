"""One of the processes that `nproc` starts. Its outcome goes back to the launcher in a file."""

import json
import os
import sys
from dataclasses import asdict

from vlmtune.console import console, output
from vlmtune.engine.parallel.launch import JOB, Echo, launcher_folder, send_outcome
from vlmtune.findings import InputError, RunError
from vlmtune.settings.schema import Settings


def main() -> int:
    folder = launcher_folder()
    assert folder is not None
    job = json.loads((folder / JOB).read_text())
    console.quiet = os.environ["RANK"] != "0"
    settings = Settings(**job["settings"])
    try:
        if job["workflow"] == "train":
            from vlmtune.workflows.training import train

            result = asdict(train(settings))
        else:
            from vlmtune.workflows.checking import check

            result = asdict(check(settings, output if job["shown"] else None))
    except Echo as echo:
        return echo.code
    except InputError as error:
        send_outcome(folder, refusal=[asdict(finding) for finding in error.findings])
        return 2
    except (RunError, KeyboardInterrupt) as error:
        send_outcome(folder, failure=str(error) or "Interrupted.")
        return 1
    if os.environ["RANK"] == "0" or result.get("ok") is False:
        send_outcome(folder, result=result)
    return 0


if __name__ == "__main__":
    sys.exit(main())
