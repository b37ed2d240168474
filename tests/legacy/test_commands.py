"""The four models through train, eval, predict and merge."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import vlmtune
from tests.architectures.checkpoints import CASES, NAMES, PARITY, load, load_processor, read_config
from tests.legacy.runs import sampled, train
from tests.media.films import write_film
from vlmtune.cli.main import main


def tensors_of(folder, name="model"):
    return load_file(Path(folder) / f"{name}.safetensors")


@pytest.mark.parametrize("name", sampled(NAMES, "mpt", "mplug-owl", "qwen-vl"))
def test_train_evaluate_predict_and_merge(name, checkpoints, data, tmp_path):
    run = tmp_path / "run"
    first, _ = train(run, model_id=checkpoints[name], data_path=data[name], max_steps=2, learning_rate=0.005)
    merged = vlmtune.merge(run, tmp_path / "merged")
    assert tensors_of(merged).keys() == tensors_of(checkpoints[name]).keys()
    assert read_config(merged).keys() >= read_config(checkpoints[name]).keys()
    scored = vlmtune.evaluate(run, data[name], max_new_tokens=4)
    assert scored.scores["loss"] < scored.base["loss"] == pytest.approx(first, rel=1e-4)
    second = next(each for each in scored.predictions if each["row"] == (1 if name == "mpt" else 2))
    answer = vlmtune.predict(merged, second["question"], second["images"], max_new_tokens=4, dtype="float32")
    assert answer == second["answer"]


@pytest.mark.parametrize("name", sampled(NAMES, "qwen-vl"))
def test_full_tuning_writes_the_original_layout(name, checkpoints, data, tmp_path):
    parts = {} if name == "mpt" else {"train_vision_projector": True}
    train(tmp_path, model_id=checkpoints[name], data_path=data[name], use_lora=False, max_steps=2, **parts)
    before, after = tensors_of(checkpoints[name]), tensors_of(tmp_path)
    assert before.keys() == after.keys()
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert any(
        part in key for key in changed for part in ("img_projection", "abstractor", "attn_pool")
    ) == bool(parts)
    assert not [key for key in changed if "vision_model" in key or "resblocks" in key]


@pytest.mark.parametrize("name", CASES)
def test_load_model_needs_only_the_config_and_the_weights(name):
    torch.testing.assert_close(
        vlmtune.load_model(PARITY / name).state_dict(), load(PARITY / name).state_dict()
    )


@pytest.mark.parametrize(("alias", "name"), [("phi3-v", "phi3v"), ("qwen-vl-chat", "qwen-vl")])
def test_lmms_finetunes_aliases(alias, name, checkpoints, data):
    result = vlmtune.check(model_id=alias, model_local_path=checkpoints[name], data_path=data[name])
    assert result.ok, result.findings


def test_a_prefix_lm_trains_with_attention_dropout(checkpoints, data, tmp_path):
    settings = {"model_id": checkpoints["mpt"], "data_path": data["mpt"]}
    dropouts = ["attn_pdrop=0.1", "resid_pdrop=0.05", "emb_pdrop=0.05"]
    without = train(tmp_path / "without", max_steps=1, **settings)
    losses = train(tmp_path / "attention", config_overrides=dropouts[0], **settings)
    assert losses[-1] < 0.8 * losses[0]
    with_all = train(tmp_path / "all", config_overrides=dropouts, max_steps=1, **settings)
    assert len({round(first[0], 4) for first in (without, losses, with_all)}) == 3


def test_a_prefix_lm_dialogue_is_scored_and_answered_turn_by_turn(checkpoints, data, tmp_path):
    """The oracle runs each answer with nothing after it, so it cannot see a later question."""
    (tmp_path / "row.jsonl").write_text(data["mpt"].read_text().splitlines()[1])
    scored = vlmtune.evaluate(checkpoints["mpt"], tmp_path / "row.jsonl", dtype="float32", max_new_tokens=8)

    model, tokenizer = load(checkpoints["mpt"]), load_processor(checkpoints["mpt"]).tokenizer
    turns = [
        ("User: What colour is the sky?\nAssistant:", " blue"),
        ("\nUser: And the grass?\nAssistant:", " green"),
    ]
    ids, spans, losses, answers = [], [], [], []
    for number, (question, answer) in enumerate(turns, 1):
        asked, said = tokenizer.encode(question), tokenizer.encode(answer + tokenizer.eos_token)
        ids, spans = ids + asked, spans + [number] * len(asked)
        generated = model.generate(torch.tensor([ids]), span_ids=torch.tensor([spans]), max_new_tokens=8)
        answers.append(tokenizer.decode(generated[0, len(ids) :]).strip())
        ids, spans = ids + said, spans + [0] * len(said)
        logits = model(torch.tensor([ids]), span_ids=torch.tensor([spans])).logits[0, -len(said) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(said), reduction="none").tolist()
    assert scored.scores["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert [each["answer"] for each in scored.predictions] == answers


def test_mplug_owl_trains_its_temporal_layers_on_video_in_bf16(checkpoints, data, tmp_path):
    flags = {"train_vision_encoder": True, "use_vision_lora": False, "gradient_checkpointing": True}
    model = checkpoints["mplug-owl"]
    losses = train(
        tmp_path, model_id=model, data_path=data["clips"], dtype="bfloat16", learning_rate=0.01, **flags
    )
    assert losses[-1] < 0.8 * losses[0]
    before, after = tensors_of(model), vlmtune.load_model(tmp_path).state_dict()
    temporal = [name for name in before if ".temporal." in name]
    assert len(temporal) == 16
    assert all((after[name] - before[name]).abs().max() > 5e-3 for name in temporal)


@pytest.mark.exhaustive
def test_mplug_owls_records_and_flags(checkpoints, data, tmp_path):
    shutil.copy(data["mpt"].with_name("red.png"), tmp_path)
    write_film(tmp_path / "clip.mp4", count=6)
    records = [
        {
            "text": "Be brief.\nHuman: <image>\nHuman: Colour?\nAI: red",
            "image": "red.png",
            "task_type": "llava_sft",
        },
        {
            "text": "Be brief.\nHuman: <|video|>\nHuman: Long?\nAI: no\nHuman: Sure?\nAI: yes",
            "video": "clip.mp4",
        },
    ]
    rows = tmp_path / "sft.jsonl"
    rows.write_text("".join(json.dumps(record) + "\n" for record in records))
    held_out = tmp_path / "dev.jsonl"
    held_out.write_text(json.dumps({"text": "Be brief.\nHuman: Which colour?\nAI: red"}))
    (tmp_path / "v0.yaml").write_text(json.dumps({"data_files": [str(rows), str(held_out)]}))
    flags = (
        "--pretrained-ckpt {} --mm-config {} --save-path {} --seq-length 2048 --micro-batch-size 2 --lr 0.01 "
        "--train-epochs 3 --num-warmup-steps 0 --gradient-accumulation-steps 1 --clip-grad 1.0 --min-lr 1e-7 "
        "--eval-iters 2 --save-interval 500 --use-lora --lora-dropout 0.05 --gradient-checkpointing --bf16"
    )
    values = iter([checkpoints["mplug-owl"], tmp_path / "v0.yaml", tmp_path / "run"])
    assert main(["train", *(str(next(values)) if word == "{}" else word for word in flags.split())]) == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["after"]["loss"] < summary["before"]["loss"]


def test_an_adapter_saved_by_phi3v_finetuning_loads(checkpoints, data, tmp_path):
    """Its trainer wraps the model in stock peft, with full paths as targets and the head among them."""
    targets = ["model.layers.5.self_attn.qkv_proj", "model.layers.5.mlp.down_proj", "lm_head"]
    config = LoraConfig(
        r=4, lora_alpha=8, target_modules=targets, task_type="CAUSAL_LM", init_lora_weights=False
    )
    theirs = get_peft_model(load(checkpoints["phi3v"]), config).eval()
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    ids = torch.arange(20)[None]
    torch.testing.assert_close(vlmtune.load_model(tmp_path / "adapter")(ids).logits, theirs(ids).logits)
    merged = vlmtune.load_model(vlmtune.merge(tmp_path / "adapter", tmp_path / "merged"))
    torch.testing.assert_close(merged(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)
    settings = {"model_id": checkpoints["phi3v"], "data_path": data["phi3v"], "max_steps": 2}
    first, second = train(
        tmp_path / "run", lora_weight_path=tmp_path / "adapter", learning_rate=0.005, **settings
    )
    assert second < first


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("vision", "projector", "language"),
    [
        ("lora", "lora", "lora"),
        ("full", "frozen", "frozen"),
        ("frozen", "full", "lora"),
        ("full", "full", "full"),
        ("lora", "full", "frozen"),
    ],
)
@pytest.mark.parametrize("name", NAMES[1:])
def test_any_part_trains_in_bf16_and_merges(
    name, vision, projector, language, checkpoints, data, tmp_path, capsys
):
    settings = {
        "model_id": checkpoints[name],
        "data_path": data[name],
        "learning_rate": 0.003,
        "max_steps": 3,
    }
    tunings = {"vision_tuning": vision, "projector_tuning": projector, "language_tuning": language}
    losses = train(tmp_path / "run", dtype="bfloat16", gradient_checkpointing=True, **settings, **tunings)
    assert "Using the plain one" not in capsys.readouterr().err
    assert losses[-1] < losses[0]
    merged = vlmtune.merge(tmp_path / "run", tmp_path / "merged")
    assert tensors_of(merged).keys() == tensors_of(checkpoints[name]).keys()
