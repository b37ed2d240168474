"""The estimate from fake tensors, against what torch's profiler sees a real step allocate."""

import json

import pytest
import transformers
from torch.profiler import profile

import vlmtune
from tests.families import compare
from tests.families.rows import MIXED_ROWS, TEXT_ROWS, write_rows
from tests.families.tiny import FAMILIES, tiny_model
from tests.steps import encoded
from vlmtune.checks.memory import estimate_peak
from vlmtune.tasks.chat import ChatTask
from vlmtune.tasks.language import LanguageTask
from vlmtune.vlm import building


def wider_llava(folder, width, layers, weights=True):
    config = transformers.AutoConfig.from_pretrained(tiny_model("llava"))
    sizes = {
        "hidden_size": width,
        "intermediate_size": width * 11 // 4,
        "num_hidden_layers": layers,
        "head_dim": width // 4,
    }
    config.text_config.update(sizes)
    (transformers.AutoModelForImageTextToText.from_config(config) if weights else config).save_pretrained(
        folder
    )
    transformers.AutoProcessor.from_pretrained(tiny_model("llava")).save_pretrained(folder)
    return folder


def measured_peak(settings, trace, monkeypatch):
    """Of a whole real run of two steps, less the self-test, which the estimate leaves out too."""
    load = LanguageTask.load

    def load_into_memory(*arguments, **options):
        # Loaded weights may be mapped from their file, which the profiler does not see.
        model = load(*arguments, **options)
        for weight in model.network.parameters():
            weight.data = weight.data.clone()
        return model

    monkeypatch.setattr(LanguageTask, "load", load_into_memory)
    monkeypatch.setattr(building, "fast_path_fault", lambda *_: None)
    with profile(profile_memory=True) as profiler:
        vlmtune.train(settings, output_dir=trace.with_name("run"), max_steps=2, save_strategy="no")
    profiler.export_chrome_trace(str(trace))
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == "[memory]"]
    # By address: the profiler also reports the freeing of what an earlier profile saw allocated.
    held, now, peak = {}, 0, 0
    for event in sorted(events, key=lambda event: event["ts"]):
        address, size = event["args"]["Addr"], max(0, event["args"]["Bytes"])
        now += size - held.get(address, 0)
        held[address], peak = size, max(peak, now)
    return peak


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "float32", "gradient_checkpointing": False},
        {"dtype": "float32", "language_tuning": "full", "gradient_checkpointing": True},
        {"dtype": "bfloat16", "fast": False, "vision_tuning": "lora", "gradient_checkpointing": False},
    ],
)
def test_the_estimate_is_within_15_percent_of_the_measured_peak(changes, tmp_path, monkeypatch):
    model = wider_llava(tmp_path / "model", width=256, layers=4)
    settings = vlmtune.Settings(model_id=model, data_path=write_rows(tmp_path), device="cpu", **changes)
    task = ChatTask(settings)
    estimate, measured = (
        estimate_peak(task, settings, encoded(task, settings.data_path[0]), "cpu", 2**40),
        measured_peak(settings, tmp_path / "trace.json", monkeypatch),
    )
    print(f"estimate / measured = {estimate / measured:.3f}")
    assert estimate == pytest.approx(measured, rel=0.15)


def test_a_large_model_is_judged_with_no_weights_and_a_remedy_is_named(tmp_path, command):
    model = wider_llava(tmp_path / "model", width=16384, layers=2, weights=False)  # about 6 billion weights
    arguments = [
        "check",
        "--model_id",
        model,
        "--data_path",
        write_rows(tmp_path),
        "--json",
        tmp_path / "out.json",
    ]
    code, output, _ = command(*arguments, "--gpu_memory", "24GB")
    assert code == 0 and "The run fits in 24.0 GiB" in output
    assert 11 * 2**30 < json.loads((tmp_path / "out.json").read_text())["estimated_memory"] < 14 * 2**30

    code, output, _ = command(*arguments, "--gpu_memory", "8GB", "--use_lora", "False")
    assert code == 2 and "--language_tuning lora --q_lora True" in output


SAMPLED = ("qwen3_vl", "smolvlm", "text")


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[] if f in SAMPLED else pytest.mark.exhaustive) for f in FAMILIES]
)
def test_every_family_runs_on_fake_weights(family, tmp_path):
    data = write_rows(tmp_path, TEXT_ROWS if family == "text" else MIXED_ROWS[:2])
    tunings = ({}, {"language_tuning": "full"})
    lora, full = (
        vlmtune.check(model_id=tiny_model(family), data_path=data, gpu_memory="24GB", dtype="float32", **each)
        for each in tunings
    )
    model = compare.stock_model(family)
    held = 4 * model.num_parameters()
    blocks = sum(
        w.numel() for name, w in model.get_decoder().named_parameters() if "layers" in name.split(".")
    )
    assert lora.ok and held < lora.estimated_memory
    assert held + 12 * blocks < full.estimated_memory


def test_sharding_costs_more_than_its_shares(tmp_path):
    model = wider_llava(tmp_path / "model", width=4096, layers=4, weights=False)
    block, data = 4096**2 * (3 + 3 * 11 / 4), write_rows(tmp_path, TEXT_ROWS)

    def in_blocks(parallel, dtype):
        """Bytes for each weight of one block."""
        changes = {
            "parallel": parallel,
            "nproc": 8,
            "dtype": dtype,
            "language_tuning": "full",
            "device": "cpu",
        }
        task = ChatTask(settings := vlmtune.Settings(model_id=model, **changes))
        return estimate_peak(task, settings, encoded(task, data), "cuda", 2**40) / block

    # Four blocks' shares of weights, gradients and moments; three gathered blocks; two blocks' gradients.
    assert in_blocks("fsdp", "bfloat16") == pytest.approx(4 * 16 / 8 + 3 * 2 + 2 * 4, rel=0.1)
    # Whole in bfloat16; shares of float32 weights, gradients and moments; two buckets.
    assert in_blocks("zero2", "bfloat16") == pytest.approx(4 * (2 + 16 / 8) + 2**28 / block, rel=0.1)
