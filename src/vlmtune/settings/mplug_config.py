"""mPLUG-Owl's `--mm-config` file, which names the data."""

from typing import Any

from vlmtune.findings import Finding, InputError
from vlmtune.settings.yaml_file import read_yaml


def read_mm_config(path: Any) -> dict[str, Any]:
    config = read_yaml(str(path))
    files = config.get("data_files")
    if not isinstance(files, list) or len(files) not in (1, 2):
        message = "It has no data_files list."
        fix = "Write data_files: [train.jsonl, validation.jsonl]."
        raise InputError(Finding("bad-settings-file", message, fix, file=str(path)))
    return {
        "data_path": files[:1],
        "eval_data_path": files[1:],
        "augment": bool(config.get("train_processors")),
    }
