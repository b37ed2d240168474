"""Read a settings file as people save it."""

from pathlib import Path
from typing import Any

import yaml

from vlmtune.decoding import decode_text, without_fence
from vlmtune.findings import Finding, InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000


def read_yaml(path: str) -> dict[str, Any]:
    def refuse(message: str, fix: str) -> InputError:
        return InputError(Finding("bad-settings-file", message, fix, file=path))

    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise refuse(f"It cannot be read: {error.strerror}.", "Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise refuse(f"It is over {MAX_BYTES // 1024} KiB.", "If this is the data, pass it as --data_path.")

    text = without_fence(_without_tabs(decode_text(raw, path)))
    try:
        if "\xa0" in text and not _is_mapping(text):  # web pages indent with no-break spaces
            text = text.replace("\xa0", " ")
        _check_shape(yaml.compose(text, yaml.SafeLoader))
        values = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f"Line {error.problem_mark.line + 1}" if error.problem_mark else "It"
        fix = "Write one `name: value` a line, with text that holds : # or \\ in single quotes."
        raise refuse(f"{line} is not valid YAML: {error.problem}.", fix) from None
    except RecursionError:
        raise refuse(f"It is nested over {MAX_DEPTH} deep.", "Write one `name: value` a line.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise refuse(f"It is not valid: {error}.", "Write one `name: value` a line.") from None
    if not isinstance(values, dict | None):
        fix = "Write one `name: value` a line. If this is the data, pass it as --data_path."
        raise refuse("It does not hold named settings.", fix)
    return {str(name): value for name, value in (values or {}).items()}


def _is_mapping(text: str) -> bool:
    try:
        return isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode)
    except yaml.YAMLError:
        return False


def _without_tabs(text: str) -> str:
    """YAML forbids the tabs that editors indent with and leave at the ends of lines."""
    lines = []
    for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n"):
        body = line.lstrip(" \t")
        indent = line[: len(line) - len(body)].replace("\t", "  ")
        lines.append(indent + body.rstrip("\t").replace(":\t", ": ", 1))
    return "\n".join(lines)


def _check_shape(root: yaml.Node | None) -> None:
    """Refuse repeated names, of which YAML would keep the last, and aliases that expand without bound."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                name = str(key.value).replace("-", "_").lower() if isinstance(key, yaml.ScalarNode) else None
                if name in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} sets {name} a second time")
                seen.add(name)
                pending.append((value, depth + 1))
        elif isinstance(node, yaml.SequenceNode):
            pending.extend((item, depth + 1) for item in node.value)
    raise ValueError(f"it holds over {MAX_VALUES} values")
