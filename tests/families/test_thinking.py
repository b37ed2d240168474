"""Thinking templates: what is supervised, after which prompt, and what comes back as the answer."""

import pytest

import vlmtune
from tests.families import compare, oracle, templates
from tests.families.rows import write_rows
from tests.families.tiny import tiny_model
from vlmtune.settings.rows import read_rows
from vlmtune.tasks.chat import ChatTask

REASONED = {"content": "red", "reasoning_content": "the colour"}
INLINE = {"content": "<think>\nthe colour\n</think>\n\nred"}


def dialogue(question="what is this", **answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", **answer}]}


def encoded(family, folder, answer, **settings):
    settings = vlmtune.Settings(model_id=tiny_model(family), **settings)
    task = ChatTask(settings)
    return task, *task.encode(read_rows(settings, [str(write_rows(folder, [dialogue(**answer)]))]).samples)


@pytest.mark.parametrize(
    ("family", "answer", "learned"),
    [
        ("qwen3_5", {"content": "red"}, "red<|im_end|>"),
        ("qwen3_5", REASONED, "the colour\n</think>\n\nred<|im_end|>"),
        ("qwen3_5", INLINE, "the colour\n</think>\n\nred<|im_end|>"),
        ("qwen3_vl_moe", {"content": "red"}, "\n</think>\n\nred<|im_end|>"),
        ("gemma4_moe", {"content": "red"}, "red<turn|>"),
        ("gemma4_moe", INLINE, "<|channel>thought\nthe colour\n<channel|>red<turn|>"),
        # Its template has no place for reasoning.
        ("qwen3_vl", REASONED, "<think>\nthe colour\n</think>\n\nred<|im_end|>"),
    ],
)
def test_the_reply_is_learned_once_after_the_served_prompt(family, answer, learned, tmp_path):
    task, (example,), findings = encoded(family, tmp_path, answer)
    (sequence,), processor = example.sequences, oracle.load_processor(tiny_model(family))
    ids, start, thinks = sequence.ids(), sequence.answers[0].start, "colour" in learned
    switch = {"enable_thinking": thinks} if "enable_thinking" in processor.chat_template else {}
    question = [{"role": "user", "content": [{"type": "text", "text": "what is this"}]}]
    [served] = processor.apply_chat_template(question, add_generation_prompt=True, tokenize=True, **switch)
    labels = sequence.labels(ids)
    assert not findings and not task.preprocessor.template.warnings
    assert ids[:start].tolist() == served == task.tokenizer.prompt(example.sample, 1, ()).ids().tolist()
    assert processor.decode(labels[labels >= 0]) == learned
    assert task.preprocessor.reply(labels[labels >= 0][:-1], example.sample) == ("the colour" * thinks, "red")


@pytest.mark.parametrize(
    ("family", "reasons"),
    [
        ("qwen3_vl_moe", False),
        pytest.param("qwen3_5", True, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5", False, marks=pytest.mark.exhaustive),
        pytest.param("gemma4_moe", True, marks=pytest.mark.exhaustive),
    ],
)
def test_answers_learnt_by_heart_score_in_full(family, reasons, tmp_path):
    thought = {"reasoning_content": "the colour"} if reasons else {}
    data = write_rows(
        tmp_path,
        [dialogue(f"what is {x}", content=y, **thought) for x, y in (("this", "red"), ("a", "blue"))],
    )
    settings = {"language_tuning": "full", "learning_rate": 0.005, "max_steps": 30, "max_new_tokens": 24}
    settings |= {"max_steps": 150} if family == "gemma4_moe" else {}  # its capped logits learn slowly
    run = compare.train(family, data, tmp_path / "run", **settings)
    assert vlmtune.evaluate(run, data, max_new_tokens=24).scores["exact_match"] == 1
    answer = vlmtune.predict(run, "what is a", max_new_tokens=24)
    assert (answer, answer.reasoning_content) == ("blue", "the colour" * reasons)
    if family == "qwen3_5":
        assert f"enable_thinking={reasons}" in (run / "README.md").read_text()


def test_template_arguments_reach_the_template_or_are_refused(tmp_path):
    task, (example,), _ = encoded(
        "qwen3_5", tmp_path, {"content": "red"}, chat_template_kwargs="enable_thinking=true"
    )
    (sequence,) = example.sequences
    assert task.preprocessor.tokenizer.decode(sequence.ids()[: sequence.answers[0].start]).endswith(
        "<think>\n"
    )
    _, _, (finding,) = encoded("qwen3_5", tmp_path, REASONED, chat_template_kwargs="enable_thinking=false")
    assert finding.code == "template-drops-text"
    with pytest.raises(vlmtune.InputError, match=r"does not read enable_thinkin\b"):
        encoded("qwen3_5", tmp_path, REASONED, chat_template_kwargs="enable_thinkin=true")


def test_a_turn_that_two_tokens_end_stops_at_the_second(tmp_path):
    (tmp_path / "t.jinja").write_text(templates.QWEN3.replace("<|im_end|>\\n", "<|im_end|></s>"))
    task, (example,), _ = encoded("qwen3_5", tmp_path, {"content": "red"}, chat_template=tmp_path / "t.jinja")
    labels, tokenizer = example.sequences[0].labels(example.sequences[0].ids()), task.preprocessor.tokenizer
    assert tokenizer.decode(labels[labels >= 0]) == "red<|im_end|></s>"
    assert task.preprocessor.stop_token == tokenizer.eos_token_id
