"""The names that people give to columns, and what each means here."""

import re
import unicodedata
from functools import lru_cache


def _names(words: str) -> tuple[str, ...]:
    return tuple(word.replace("_", "") for word in words.split())


# Where a row has several names of one meaning, the earliest here is used.
SYNONYMS = {
    "messages": _names("messages conversations conversation dialogue dialog chat turns texts"),
    "image": _names(
        "image images image_path image_paths image_file image_files image_filename image_name image_url "
        "image_urls img imgs img_path picture pictures photo photos"
    ),
    "video": _names("video videos video_path video_paths video_file video_name video_url"),
    "file": _names("file_name file_names file_path file path"),
    "question": _names("question prompt instruction query problem user"),
    "input": _names("input"),
    "answer": _names(
        "answer completion output response assistant answers caption solution target ground_truth "
        "captions description text label"
    ),
    "system": _names("system system_prompt system_message"),
    "history": _names("history"),
    "start": _names("start start_time video_start"),
    "end": _names("end end_time video_end"),
    "fps": _names("fps"),
    "text": _names("text"),
}
KNOWN_NAMES = frozenset(name for names in SYNONYMS.values() for name in names)
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")


@lru_cache(maxsize=4096)
def plain_name(key: object) -> str:
    """`Image Path`, `imagePath` and `image_path` are one name."""
    return re.sub(r"[\s_\-:.*\ufeff\u200b]+", "", unicodedata.normalize("NFKC", str(key))).casefold()


def is_turn(value: object) -> bool:
    """Tells one row's list of turns from a list of rows."""
    if not isinstance(value, dict):
        return False
    names = set(map(plain_name, value))
    return not names.isdisjoint(ROLE_KEYS) and not names.isdisjoint(CONTENT_KEYS)
