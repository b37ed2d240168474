import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.grounding.scenes import FIXTURE, film
from vlmtune.architectures.tubedetr import TubeDetrProcessor


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    film(folder / "wide.mp4")
    film(folder / "short.mp4", frames=13)
    film(folder / "tall.mp4", size=(96, 128))
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The original's tiny checkpoint, with its RoBERTa, and a tokenizer of a few words."""
    folder = tmp_path_factory.mktemp("tubedetr")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(FIXTURE / name, folder)
    words = [
        "<s>",
        "<pad>",
        "<unk>",
        "red",
        "bar",
        "green",
        "pillar",
        "blue",
        "ball",
        "before",
        "after",
        "sunrise",
    ]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>")
    TubeDetrProcessor(wrapped, resolution=48).save_pretrained(folder)
    return folder
