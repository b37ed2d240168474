"""README.md in a run folder: what the model is, how it scores, and the lines that load it."""

import hashlib
import re
from pathlib import Path

import yaml

from vlmtune.engine.run_folder import RunFolder
from vlmtune.findings import printable
from vlmtune.report.run_files import Run, json_mapping, numbers
from vlmtune.report.run_page import SCORE_NAMES, description

CARD = "README.md"
_SIGNATURE = "\n<!-- vlmtune rewrites this card until someone edits it: {} -->\n"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&#~$!:@]")


def _signed(text: str) -> str:
    return text + _SIGNATURE.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def is_replaceable(path: Path) -> bool:
    try:
        text = path.read_text(encoding="utf-8")
    except FileNotFoundError:
        return not path.is_symlink()
    except (OSError, ValueError):
        return False
    return text == _signed(text[: -len(_signed(""))])


def _plain(text: object) -> str:
    return _MARKDOWN.sub(lambda match: "\\" + match.group(), " ".join(printable(str(text)).split()))


def model_card(run: Run) -> str:
    places = [run.folder, *RunFolder(str(run.folder)).checkpoints()[-1:]]
    saved = next(
        (p for p in places if (p / "adapter_config.json").exists() or (p / "config.json").exists()), None
    )
    adapter = json_mapping(saved / "adapter_config.json") if saved else {}
    base = str(adapter.get("base_model_name_or_path") or run.model)
    auto_class = _auto_class(saved) if saved else None

    library = "vlmtune" if not auto_class else "peft" if adapter else "transformers"
    front: dict[str, object] = {"library_name": library}
    if _HUB_NAME.fullmatch(base) and not Path(base).exists():
        front["base_model"] = base
    if auto_class:
        front["pipeline_tag"] = "text-generation" if auto_class.endswith("LM") else "image-text-to-text"
    front["tags"] = ["vlmtune", *["lora"] * bool(adapter)]

    steps = numbers(run.summary).get("steps", run.history.step)
    rows = f" on data of {run.checked.rows:,} rows" if run.checked else ""
    length = f"{steps:,} step{'s' * (steps != 1)}{rows}"
    lines = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {_plain(run.folder.name)}",
        f"{_plain(base or 'A model')}, fine-tuned with vlmtune for {length}: {_plain(description(run))}.",
    ]
    if not run.summary:
        lines.append("This run has not finished. `vlmtune train run.yaml --resume` continues it.")
    if run.scores:
        table = ["| Held out | Before | After |", "|---|--:|--:|"] + [
            f"| {_plain(SCORE_NAMES.get(s.name, s.name))} | {s.text(s.before)} | {s.text(s.after)} |"
            for s in run.scores
        ]
        lines += ["## Scores", "\n".join(table)]
    if saved:
        # The stock lines would load an adapter's base without the overrides that it was trained under.
        stock = None if adapter and run.settings.get("config_overrides") else auto_class
        code = _loading_lines(str(saved), base if adapter else None, stock)
        lines += ["## Loading", "```python\n" + "\n".join(code) + "\n```"]
    lines += [
        "## Training",
        "`run.yaml` holds every setting, and `report.html` shows the curves and answers.",
    ]
    return _signed("\n\n".join(lines) + "\n")


def _auto_class(folder: Path) -> str | None:
    """The Auto class that loads the model, or None for an architecture that transformers lacks."""
    processor = json_mapping(folder / "processor_config.json")
    if "format_version" in processor:  # only our own processors write one
        return None
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TEXT
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_TEXT,
    )
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    kinds = {
        kind for kind, name in PROCESSOR_MAPPING_NAMES.items() if name == processor.get("processor_class")
    }
    is_causal = not processor or (kinds & TEXT.keys() and not kinds & IMAGE_TEXT.keys())
    return "AutoModelForCausalLM" if is_causal else "AutoModelForImageTextToText"


def _loading_lines(folder: str, adapter_base: str | None, auto_class: str | None) -> list[str]:
    place = f"run = {folder!r}"
    if not auto_class:
        return ["import vlmtune", "", place, "model = vlmtune.load_model(run)"]
    imports = [f"from transformers import {auto_class}, AutoProcessor"]
    loading = ["processor = AutoProcessor.from_pretrained(run)"]
    if adapter_base is None:
        return [*imports, "", place, *loading, f"model = {auto_class}.from_pretrained(run)"]
    loading += [
        f"base = {auto_class}.from_pretrained({adapter_base!r})",
        "model = PeftModel.from_pretrained(base, run)",
    ]
    return ["from peft import PeftModel", *imports, "", place, *loading]
