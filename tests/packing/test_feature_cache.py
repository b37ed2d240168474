import json
import os
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.families import compare
from tests.families.rows import write_rows
from tests.families.tiny import tiny_model
from tests.processes import Command, flags
from vlmtune.packing import feature_cache
from vlmtune.packing.feature_cache import FeatureCache

PICTURES = 3


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache" / "vlmtune" / "features").glob("*"))


@pytest.fixture
def train(tmp_path):
    """Returns how often the tower ran, and the losses."""
    data = write_rows(tmp_path)

    def run(**settings):
        settings = {"max_steps": 2, "learning_rate": 0.01, "overwrite_output_dir": True} | settings
        folder = compare.train("idefics3", data, tmp_path / "run", **settings)
        return json.loads((folder / "summary.json").read_text())["work"]["tower_runs"], compare.losses(folder)

    return run


def test_a_later_run_is_served_from_disk_with_the_same_losses(train):
    runs, losses = train()
    assert runs == PICTURES
    assert train() == (0, losses)
    assert train(lora_r=4)[0] == 0
    assert [train(projector_tuning="full")[0] for _ in range(2)] == [PICTURES, 0]


def test_the_key_covers_content_weights_dtype_and_preprocessing(train, tmp_path):
    train()
    assert train(dtype="bfloat16")[0] == PICTURES
    assert train(max_image_size=28)[0] == PICTURES

    model = shutil.copytree(tiny_model(), tmp_path / "model")
    assert train(model_id=model)[0] == 0
    weights = load_file(model / "model.safetensors")
    next(tensor for name, tensor in weights.items() if "vision_model.encoder" in name).view(-1)[0] += 1e-3
    save_file(weights, tmp_path / "changed.safetensors")
    (tmp_path / "changed.safetensors").replace(model / "model.safetensors")
    assert train(model_id=model)[0] == PICTURES

    Image.new("RGB", (64, 48), "red").save(tmp_path / "a.png")
    assert train()[0] == 1


@pytest.mark.parametrize("settings", [{"vision_tuning": "lora"}, {"augment": True}])
def test_nothing_is_cached_when_the_tower_trains_or_inputs_are_augmented(train, entries, settings):
    assert train(**settings)[0] >= 2 * PICTURES
    assert not entries()


def test_damaged_entries_are_recomputed(train, entries):
    _, losses = train()
    cut, flipped, swapped = entries()
    swapped.write_bytes(cut.read_bytes())
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:-2] + b"\x7f\x7f")
    assert train() == (PICTURES, losses)
    assert train()[0] == 0


def test_two_runs_share_the_cache_at_once(train, tmp_path, entries):
    settings = flags(
        model_id=tiny_model(), data_path=tmp_path / "data.json", max_steps=2, dtype="float32", device="cpu"
    )
    commands = [
        Command(["train", *settings, "--output_dir", tmp_path / name], tmp_path / f"{name}.log")
        for name in "xy"
    ]
    assert [command.wait() for command in commands] == [0, 0]
    assert compare.losses(tmp_path / "x") == compare.losses(tmp_path / "y")
    assert len(entries()) == PICTURES


def test_it_spills_to_disk_and_keeps_to_its_limit_by_dropping_earlier_runs(entries, monkeypatch):
    monkeypatch.setattr(feature_cache, "MEMORY_BYTES", 10_000)
    for tower in ("earlier", "later"):
        cache = FeatureCache(tower, disk_bytes=50_000)
        for index in range(30):
            cache.put(str(index), {"x": torch.full((1000,), float(index))})
        assert cache.memory_bytes <= 10_000
        assert 40_000 < sum(entry.stat().st_size for entry in entries()) <= 50_000
        assert [cache.get(str(index))["x"][0] for index in range(10)] == list(range(10))
        for entry in entries():
            os.utime(entry, (0, 0))
