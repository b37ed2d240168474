"""The checks of tests/families, against the same plain peft loop, for models that the Auto classes lack."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

import vlmtune
from tests.architectures.checkpoints import PARITY, load, load_processor, read_config, write_checkpoint
from tests.families import compare, oracle
from tests.families.rows import MIXED_ROWS, TEXT_ROWS, VIDEO_ROWS, row, write_rows
from tests.legacy.runs import sampled, train

DIALOGUES = [*TEXT_ROWS, row("say red", "red", "and green?", "green", system_prompt="Be brief.")]
ROWS = {"mpt": DIALOGUES, "phi3v": MIXED_ROWS, "qwen-vl": MIXED_ROWS, "mplug-owl": MIXED_ROWS + VIDEO_ROWS}
END_TOKENS = {"mpt": "<|endoftext|>", "phi3v": "<|end|>", "qwen-vl": "<|im_end|>", "mplug-owl": "</s>"}


def mpt_like(case):
    return read_config(PARITY / "mpt" / case) | {"vocab_size": 512, "max_seq_len": 256}


def plain_loss(model, name, folder, media_folder):
    processor, rows, end = load_processor(folder), ROWS[name], END_TOKENS[name]
    # The oracle expects a BOS, and searches for answers as they are spelt inside a text.
    processor.tokenizer.bos_token = processor.tokenizer.bos_token or "<|endoftext|>"
    if name == "phi3v":
        processor.tokenizer.backend_tokenizer.pre_tokenizer.prepend_scheme = "never"
    if name != "mpt":
        return oracle.step_loss(model, processor, rows, media_folder, end)
    tokenizer, waiting = processor.tokenizer, iter(rows)
    tokenizer.chat_template = processor.chat_template

    def with_spans(input_ids, **arguments):
        answers = {
            place + 1 for place, _ in oracle.supervised(tokenizer, next(waiting), input_ids[0].tolist(), end)
        }
        spans = [
            0 if place in answers else 1 + sum(a < place for a in answers)
            for place in range(input_ids.shape[1])
        ]
        return model(input_ids, span_ids=torch.tensor([spans]) * model.config.prefix_lm, **arguments)

    return oracle.step_loss(with_spans, tokenizer, rows, media_folder, end)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mpt", {}),
        pytest.param("mpt", mpt_like("learned-qkln"), marks=pytest.mark.exhaustive),
        ("mpt", mpt_like("rope-gqa")),
        pytest.param("mpt", mpt_like("mqa-seqid"), marks=pytest.mark.exhaustive),
        # Some rows are longer than this, and take the long RoPE factors.
        ("phi3v", {"original_max_position_embeddings": 90}),
        ("mplug-owl", {}),
        ("qwen-vl", {}),
    ],
)
def test_loss_and_gradients_equal_a_plain_loop(name, changes, tmp_path, capsys):
    folder, start = write_checkpoint(name, tmp_path / "model", **changes), tmp_path / "start"
    data, model = write_rows(tmp_path, ROWS[name]), load(folder)
    linear = [path for path, module in model.named_modules() if type(module) is torch.nn.Linear]
    targets = [path for path in linear if not any(word in path for word in ("vis", "abstractor", "lm_head"))]
    model = get_peft_model(
        model, LoraConfig(r=8, lora_alpha=16, target_modules=targets, init_lora_weights=False)
    )
    model.save_pretrained(start)
    loss = plain_loss(model.eval(), name, folder, tmp_path)
    loss.backward()
    expected = {key.replace(".default", ""): w.grad for key, w in model.named_parameters() if w.requires_grad}

    step = {
        "per_device_train_batch_size": len(ROWS[name]),
        "lora_weight_path": start,
        **compare.ONE_PLAIN_STEP,
    }
    for fast in (False, True):
        run = tmp_path / str(fast)
        assert train(run, model_id=folder, data_path=data, fast=fast, **step) == pytest.approx(
            [loss.item()], rel=1e-5
        )
        before, after = compare.saved_tensors(start), compare.saved_tensors(run)
        assert compare.relative_error({key: before[key] - after[key] for key in after}, expected) < 1e-4
    assert "Using the plain one" not in capsys.readouterr().err
    work = json.loads((run / "summary.json").read_text())["work"]
    assert work["tokens_computed"] < 0.95 * work["tokens"]
    assert name == "mpt" or work["tower_runs"] < work["media"]
    if name == "phi3v":
        processor = load_processor(folder)
        lengths = [
            oracle.stock_inputs(processor, each, tmp_path)["input_ids"].shape[1] for each in ROWS[name]
        ]
        assert min(lengths) < changes["original_max_position_embeddings"] < max(lengths)


@pytest.mark.parametrize("name", sampled(["phi3v", "mplug-owl", "qwen-vl"], "mplug-owl"))
def test_cached_tower_outputs_serve_a_projector_that_trains(name, checkpoints, tmp_path):
    settings = {"model_id": checkpoints[name], "data_path": write_rows(tmp_path, ROWS[name][:4])}
    # The abstractor's dropout would draw differently on the two paths.
    settings["config_overrides"] = {"attention_probs_dropout_prob": 0} if name == "mplug-owl" else {}
    settings |= compare.ONE_PLAIN_STEP | {"projector_tuning": "full", "max_steps": 2, "learning_rate": 0.1}
    fast, plain = (train(tmp_path / str(on), fast=on, **settings) for on in (True, False))
    assert fast == pytest.approx(plain, rel=1e-5)
    tensors = [compare.saved_tensors(tmp_path / on) for on in ("True", "False")]
    assert compare.relative_error(*tensors) < 1e-5
    assert json.loads((tmp_path / "True/summary.json").read_text())["work"]["tower_runs"] <= 3


@pytest.mark.exhaustive
def test_qwen_scores_rows_past_seq_length_as_it_would_alone(tmp_path):
    folder, data = write_checkpoint("qwen-vl", tmp_path / "model", seq_length=100), write_rows(tmp_path)
    scored = vlmtune.evaluate(folder, data, dtype="float32", max_new_tokens=1)
    assert scored.scores["loss"] == pytest.approx(
        plain_loss(load(folder), "qwen-vl", folder, tmp_path).item(), rel=1e-5
    )


def test_max_image_size_is_kept_in_phi3vs_saved_processor(checkpoints, data, tmp_path):
    train(tmp_path, model_id=checkpoints["phi3v"], data_path=data["phi3v"], max_image_size=56, max_steps=1)
    assert json.loads((tmp_path / "preprocessor_config.json").read_text())["num_crops"] == 1
