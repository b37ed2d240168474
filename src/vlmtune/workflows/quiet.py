"""Keep the libraries' chatter out of the user's terminal, for the length of one call."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.utils import enable_progress_bars
from transformers.utils import logging as transformers_logging

from vlmtune.console import console

LOGGERS = (
    "transformers",
    "peft",
    "accelerate",
    "bitsandbytes",
    "huggingface_hub",
    "datasets",
    "sacrebleu",
    "torch",
)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextmanager
def quiet_libraries() -> Iterator[None]:
    levels = {name: logging.getLogger(name).level for name in LOGGERS}
    had_bars = transformers_logging.is_progress_bar_enabled()
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    transformers_logging.disable_progress_bar()
    # DeepSpeed sets its own level when it is imported, and writes to standard output.
    logging.getLogger("DeepSpeed").addFilter(_is_error)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if console.is_terminal:
                enable_progress_bars()  # a download of many gigabytes is worth seeing
            yield
    finally:
        logging.getLogger("DeepSpeed").removeFilter(_is_error)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        if had_bars:
            transformers_logging.enable_progress_bar()
