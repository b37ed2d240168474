import shutil
import unicodedata
from itertools import pairwise

import pytest
import regex
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.architectures.checkpoints import (
    NAMES,
    PARITY,
    architecture_of,
    load_processor,
    qwen_ranks,
    write_byte_level_tokenizer,
    write_checkpoint,
)
from vlmtune.architectures.mplug_owl.processor import frame_indices
from vlmtune.findings import InputError

PICTURE = {"type": "image", "image": Image.new("RGB", (40, 30), "red")}
QWEN_PIECES = regex.compile(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_checkpoint(name, tmp_path_factory.mktemp(name)) for name in NAMES}


@pytest.fixture(scope="module")
def qwen(folders):
    return load_processor(folders["qwen-vl"])


def dialogue(*media):
    texts = ["What colour?", "red", "Sure?", "\nyes"]
    turns = [[{"type": "text", "text": text}] for text in texts]
    turns[0][:0] = media
    return [
        {"role": role, "content": turn} for role, turn in zip(["user", "assistant"] * 2, turns, strict=True)
    ]


def ids_of(processor, messages, **options):
    return list(processor.apply_chat_template(messages, tokenize=True, **options)[0])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mpt", "User: What colour?\nAssistant: red<|endoftext|>\nUser: Sure?\nAssistant:"),
        (
            "phi3v",
            "<s><|user|>\n<|image_slot|>\nWhat colour?<|end|>\n<|assistant|>\nred<|end|>\n"
            "<|user|>\nSure?<|end|>\n<|assistant|>\n",
        ),
        (
            "mplug-owl",
            "questions.\nHuman: <|image_slot|>\nHuman: What colour?\nAI: red</s>\nHuman: Sure?\nAI: ",
        ),
        (
            "qwen-vl",
            "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
            "<|im_start|>user\nPicture 1: <img><imgpad></img>\nWhat colour?<|im_end|>\n"
            "<|im_start|>assistant\nred<|im_end|>\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_layout(folders, name, expected):
    messages = dialogue(*[PICTURE] * (name != "mpt"))[:3]
    assert (
        load_processor(folders[name])
        .apply_chat_template(messages, add_generation_prompt=True)
        .endswith(expected)
    )


@pytest.mark.parametrize("other_tokenizer", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_is_a_prefix_of_its_dialogue_before_and_after_saving(
    folders, name, other_tokenizer, tmp_path
):
    folder = folders[name]
    if other_tokenizer:
        folder = tmp_path / "other"
        write_byte_level_tokenizer(folder)
        shutil.copy(folders[name] / "config.json", folder)
    processor = load_processor(folder)
    processor.save_pretrained(tmp_path / "saved")
    reloaded = architecture_of(folder).processor_class.from_pretrained(tmp_path / "saved")
    messages = dialogue(*[PICTURE, PICTURE] * (name != "mpt"))
    whole = ids_of(processor, messages)
    assert ids_of(reloaded, messages) == whole
    prompt = ids_of(processor, messages[:1], add_generation_prompt=True)
    assert whole[: len(prompt)] == prompt
    answer = ids_of(processor, messages[:2])[len(prompt) :]
    assert reloaded.decode(answer, skip_special_tokens=True).strip() == "red"
    assert len(set(answer) & set(processor.tokenizer.added_tokens_decoder)) == 1


def test_mpt_follows_its_tokenizers_template(folders, tmp_path):
    template = "{% for m in messages %}{{ '### ' + m['role'] + ': ' + m['content'].strip() }}{% endfor %}"
    write_byte_level_tokenizer(tmp_path, chat_template=template)
    shutil.copy(folders["mpt"] / "config.json", tmp_path)
    assert (
        load_processor(tmp_path).apply_chat_template(dialogue()[:2])
        == "### user: What colour?### assistant: red"
    )


def test_mplug_owl_tokenises_piece_by_piece_like_the_original(folders):
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folders["mplug-owl"] / "tokenizer.model"))
    expected = [1]
    for piece in ["Be brief.", "\nHuman: ", [440] * 7, "\nHuman: ", "What colour?\n", "AI: ", "red", [2]]:
        expected += pieces.encode(piece) if isinstance(piece, str) else piece
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        *dialogue(PICTURE)[:2],
    ]
    assert ids_of(load_processor(folders["mplug-owl"]), messages) == expected


def test_mplug_owl_samples_the_middle_of_each_stretch():
    assert frame_indices(101, 4) == [12, 37, 62, 87]


@given(st.integers(1, 5000), st.integers(1, 64))
def test_sampled_frames_exist_and_are_in_order(total, count):
    indices = frame_indices(total, count)
    assert indices == sorted(indices) and indices[0] >= 0 and indices[-1] < total


def join_lowest_ranks(text):
    ranks, ids = qwen_ranks(), []
    for piece in QWEN_PIECES.findall(unicodedata.normalize("NFC", text)):
        parts = [bytes([byte]) for byte in piece.encode()]
        while pairs := [(ranks[a + b], n) for n, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]:
            _, n = min(pairs)
            parts[n : n + 2] = [parts[n] + parts[n + 1]]
        ids += [ranks[part] for part in parts]
    return ids


@given(st.lists(st.sampled_from([*"asrthed \n'12你e\u0301!", " the", " user", "red"])).map("".join))
def test_qwen_tokenizer_follows_the_tiktoken_rule(qwen, text):
    assert qwen.tokenizer.encode(text) == join_lowest_ranks(text)


def test_qwen_special_tokens_follow_the_ranks_and_boxes_survive_decoding(qwen):
    published = {"<|endoftext|>": 151643, "<|im_end|>": 151645, "<|extra_204|>": 151850, "<imgpad>": 151859}
    for token, published_id in published.items():
        assert qwen.tokenizer.encode(token) == [published_id - 151643 + len(qwen_ranks())]
    box = "<ref>cat</ref><box>(1,2),(3,4)</box>"
    assert qwen.decode(qwen.tokenizer.encode(box + "<|im_end|>"), skip_special_tokens=True) == box


def test_qwen_encodes_a_header_apart_from_an_answer_that_starts_with_a_newline(qwen):
    prompt = ids_of(qwen, dialogue()[:3], add_generation_prompt=True)
    assert ids_of(qwen, dialogue())[: len(prompt)] == prompt


def test_qwen_writes_its_tiktoken_file_back(folders, qwen, tmp_path):
    qwen.save_pretrained(tmp_path)
    assert (tmp_path / "qwen.tiktoken").read_bytes() == (folders["qwen-vl"] / "qwen.tiktoken").read_bytes()


def test_a_missing_broken_or_foreign_tokenizer_is_named(tmp_path):
    shutil.copy(PARITY / "qwen-vl/config.json", tmp_path)
    with pytest.raises(InputError, match="holds no tokenizer"):
        load_processor(tmp_path)
    (tmp_path / "qwen.tiktoken").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="not a list of base64 tokens"):
        load_processor(tmp_path)
    write_byte_level_tokenizer(tmp_path)
    with pytest.raises(InputError, match="needs <img> at id 60"):
        load_processor(tmp_path)
