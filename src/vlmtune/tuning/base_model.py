"""Which weights a run started from: a name that may be published, a commit, and a fingerprint."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
import yaml
from huggingface_hub.repocard import metadata_load
from pydantic import BaseModel
from safetensors import safe_open

from vlmtune.architectures.registry import is_built_from_parts
from vlmtune.console import notice
from vlmtune.findings import Finding, InputError
from vlmtune.media.files import stamp
from vlmtune.settings.run_file import RUN_FILE, read_run_file
from vlmtune.settings.schema import Settings
from vlmtune.tuning.sources import explained, find_file, is_local, located, model_source, named_source

COMMIT = re.compile(r"[0-9a-f]{40}")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")
# In the order in which transformers and peft look for them.
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
SAMPLE_BYTES, SAMPLES_A_TENSOR, SAMPLES_A_PICKLE = 2**15, 8, 1024
LICENSE_KEYS = ("license", "license_name")


class Base(BaseModel):
    # A hub name, or the last part of a local path.
    name: str | None = None
    on_hub: bool = False
    revision: str | None = None
    fingerprint: str | None = None
    # Of the adapter that the run began with, if any.
    adapter_fingerprint: str | None = None
    license: dict[str, str] = {}

    @classmethod
    def named(
        cls, model_id: str | None, local_path: str | None = None, revision: str | None = None
    ) -> "Base":
        """Reads no file."""
        if model_id and not is_local(model_id):
            name, revision = located(named_source(model_id, revision))
            if HUB_NAME.fullmatch(name) or not (local_path or "/" in name):
                return cls(name=name, on_hub=not is_built_from_parts(name), revision=revision)
        if not (path := local_path or model_id):
            return cls()
        if snapshot := SNAPSHOT.search(Path(path).as_posix()):
            return cls(name=snapshot[1].replace("--", "/"), on_hub=True, revision=snapshot[2])
        return cls(name=Path(path).name)

    @classmethod
    def of(cls, settings: Settings) -> "Base":
        base = cls.named(settings.model_id, settings.model_local_path, settings.model_revision)
        if source := _weights_source(settings):
            base.fingerprint, base.license = fingerprint(source), _license(source)
        if settings.lora_weight_path:
            base.adapter_fingerprint = fingerprint(settings.lora_weight_path)
        return base

    def require_weights(self, settings: Settings) -> None:
        if source := _weights_source(settings):
            _require(source, self.fingerprint, "model_id")

    def require_adapter(self, settings: Settings) -> None:
        if settings.lora_weight_path:
            _require(settings.lora_weight_path, self.adapter_fingerprint, "lora_weight_path")


def _require(source: str, recorded: str | None, setting: str) -> None:
    if recorded and fingerprint(source) not in (recorded, None):
        message = f"{source} holds other weights than the base model that the run started from."
        fix = f"Restore those weights, or name a copy of them with --{setting}."
        raise InputError(Finding("base-changed", message, fix))


def _weights_source(settings: Settings) -> str | None:
    """None for a network that is put together from parts."""
    name = settings.model_local_path or settings.model_id
    return model_source(settings) if name and not is_built_from_parts(name) else None


def pinned(settings: Settings) -> Settings:
    """With a hub model's commit as `model_revision`, so that every file, now and later, is of that commit."""
    if not (source := _weights_source(settings)):
        return settings
    if is_local(source):
        if settings.model_revision and not settings.model_local_path:
            notice(f"model_revision has no effect: {source} is a local folder.")
        return settings
    name, revision = located(source)
    revision = revision or _revision_of_adapter(settings.lora_weight_path, name)
    commit = _commit(named_source(name, revision))
    begun = _commit_of_resumed_run(settings, name)
    if begun and not COMMIT.fullmatch(revision or ""):
        if commit and commit != begun:
            notice(f"{revision or 'main'} of {name} is at {commit[:8]}. The run keeps its own, {begun[:8]}.")
        commit = begun
    update = {"model_id": located(settings.model_id)[0]} if settings.model_id else {}
    return settings.model_copy(update=update | {"model_revision": commit or revision})


def _commit(source: str) -> str | None:
    config = find_file(source, "config.json")
    return config.parent.name if config and COMMIT.fullmatch(config.parent.name) else None


def _commit_of_resumed_run(settings: Settings, name: str) -> str | None:
    file = Path(settings.output_dir or "", RUN_FILE)
    saved = read_run_file(file) if settings.resume and file.is_file() else {}
    commit = str(saved.get("model_revision"))
    return commit if COMMIT.fullmatch(commit) and named_source(str(saved.get("model_id"))) == name else None


def adapter_values(source: str | None) -> dict[str, Any]:
    """The content of an adapter's config, or nothing if `source` is no adapter."""
    if not source or not (file := find_file(source, "adapter_config.json")):
        return {}
    with explained(source, "adapter"):
        return dict(json.loads(file.read_text(encoding="utf-8")))


def _revision_of_adapter(source: str | None, name: str) -> str | None:
    values = adapter_values(source)
    return values.get("revision") if values.get("base_model_name_or_path") == name else None


def _license(source: str) -> dict[str, str]:
    card = find_file(source, "README.md")
    try:
        front = (metadata_load(card) if card else None) or {}
    except (OSError, ValueError, yaml.YAMLError):  # a card is free text, and no reason to stop a run
        return {}
    return {key: front[key] for key in LICENSE_KEYS if isinstance(front.get(key), str)}


def fingerprint(source: str) -> str | None:
    """A hash of up to 256 KiB from across each tensor. It is the same however the tensors are cut into files."""
    with explained(source, "weights"):
        digests = sorted(digest for file in _weight_files(source) for digest in _digests(file))
    return xxhash.xxh3_128_hexdigest(b"".join(digests)) if digests else None


def weight_stamps(settings: Settings) -> list[object] | None:
    """They change whenever a file of the weights that a run starts from is written. None if those are not known."""
    if not (source := _weights_source(settings)):
        return None
    groups = [_weight_files(each) for each in (source, settings.lora_weight_path) if each]
    return [(file, stamp(str(file))) for files in groups for file in sorted(files)] if all(groups) else None


def _weight_files(source: str) -> list[Path]:
    if is_local(source) and Path(source).is_file():
        return [Path(source)]
    first = next(filter(None, (find_file(source, name) for name in WEIGHT_FILES)), None)
    if not first or first.suffix != ".json":
        return [first] if first else []
    shards = [find_file(source, name) for name in set(json.loads(first.read_bytes())["weight_map"].values())]
    return [shard for shard in shards if shard] if all(shards) else []


def _digests(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        if path.suffix != ".safetensors":
            yield _sampled(file, "", 0, path.stat().st_size, SAMPLES_A_PICKLE)
            return
        with safe_open(path, "pt"):  # it validates the header, but does not give the tensors' places
            length = int.from_bytes(file.read(8), "little")
        for name, entry in json.loads(file.read(length)).items():
            if name != "__metadata__":
                start, stop = entry["data_offsets"]
                label = f"{name} {entry['dtype']} {entry['shape']}"
                yield _sampled(file, label, 8 + length + start, stop - start, SAMPLES_A_TENSOR)


def _sampled(file: BinaryIO, label: str, start: int, size: int, samples: int) -> bytes:
    digest = xxhash.xxh3_128(f"{label} {size}".encode())
    length = min(size, SAMPLE_BYTES)
    for offset in sorted({(size - length) * index // (samples - 1) for index in range(samples)}):
        file.seek(start + offset)
        digest.update(file.read(length))
    return digest.digest()
