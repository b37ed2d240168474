"""Bytes to text, for files as editors, shells and spreadsheets save them."""

import codecs
import re
from collections import Counter
from itertools import islice

from vlmtune.findings import Finding, InputError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WESTERN_LETTERS = "àáâãäåæçèéêëìíîïðñòóôõöøùúûüýþÿßœšž"
# Italian, Norwegian and Icelandic use the very bytes that set Czech, Slovak and Turkish apart.
_WESTERN_LOOKALIKES = ["àèéìòù", "æøåéèò", "áðéíóúýþæö"]
_PUNCTUATION = "\xa0‘’‚“”„«»–—…•·€£¥¢©®™°±×÷µ§¿¡ºª²³¼½¾´"
_OTHER_LATIN_ALPHABETS = [
    ("cp1250", "ąćęłńóśźż"),
    ("cp1250", "áäčďéěíĺľňóôŕřšťúůýž"),
    ("cp1250", "čćđšž"),
    ("cp1250", "áéíóöőúüű"),
    ("cp1250", "ăâîşţ"),
    ("cp1254", "çğıİöşüâîû"),
    ("cp1257", "ąčęėįšųūž"),
    ("cp1257", "āčēģīķļņšūž"),
]
_OTHER_SCRIPTS = ["cp1251", "cp932", "gb18030", "cp949", "cp950", "cp1253", "cp1255", "cp1256", "cp874"]
_WORD_OUTSIDE_ASCII = re.compile(rb"(?<![@-\xff])[@-\x7f]*+[\x80-\xff][@-\xff]*+")


def decode_text(raw: bytes, file: str, encoding: str | None = None) -> str:
    """The text of `file`, without a byte-order mark. `encoding` applies where the file has no such mark."""
    return decode_with_notice(raw, file, encoding)[0]


def decode_with_notice(raw: bytes, file: str, encoding: str | None = None) -> tuple[str, Finding | None]:
    """The text, and a warning if its code page had to be guessed."""
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    known = marked or encoding or _wide_encoding(raw[:4096])
    try:
        return raw.decode(known or "utf-8").lstrip("\ufeff"), None
    except UnicodeDecodeError as error:
        guess = None if known else _guess_code_page(raw)
        failure = error
    except (LookupError, ValueError):
        message = f"{encoding!r} is not the name of a text encoding."
        raise InputError(
            Finding("bad-encoding", message, "Use a name such as utf-8 or cp1252.", file=file)
        ) from None
    if guess is not None:
        try:
            text = raw.decode(guess)
        except UnicodeDecodeError:
            pass
        else:
            example = b" ".join(_words_outside_ascii(raw)[:3]).decode(guess, "replace")[:60]
            message = f"The file is not UTF-8. It was read as {guess}, which gives words like {example!r}."
            fix = "If those look wrong, set encoding, or save the file as UTF-8."
            return text, Finding("encoding-guessed", message, fix, "warning", file)
    line = raw.count(b"\n", 0, failure.start) + 1
    message = f"Line {line} has bytes that are not {known or 'UTF-8'} text. The file may mix encodings."
    raise InputError(Finding("bad-encoding", message, "Save the file as UTF-8, or set encoding.", file=file))


def without_fence(text: str) -> str:
    """Text copied from a chat or a web page comes inside a Markdown code block."""
    opening = re.match(r"\s*+```\w*+ *+\n", text)
    if opening is None or not text.rstrip().endswith("\n```"):
        return text
    return "\n" * opening[0].count("\n") + text[opening.end() :].rstrip().removesuffix("```")


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 and UTF-32 without a mark show in where the zero bytes of their ASCII characters fall."""
    if b"\0" not in head or len(head) < 2:
        return None
    zeros = [head[offset::4].count(0) / max(len(head[offset::4]), 1) for offset in range(4)]
    if zeros[3] == 1 and zeros[2] > 0.9 and zeros[0] < 0.5:
        return "utf-32-le"
    if zeros[0] == 1 and zeros[1] > 0.9 and zeros[3] < 0.5:
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if max(even, odd) > max(0.05, 3 * min(even, odd)) and head.count(0) > 1:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _words_outside_ascii(raw: bytes) -> list[bytes]:
    return [match.group()[:200] for match in islice(_WORD_OUTSIDE_ASCII.finditer(raw), 2000)]


def _guess_code_page(raw: bytes) -> str | None:
    words = _words_outside_ascii(raw)
    if not words or _is_damaged_utf8(words):
        return None
    sample = b" ".join(words)
    high_bytes = len(re.findall(rb"[\x80-\xff]", sample))
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", sample)))
    # In Latin scripts, accented letters stand among plain ones.
    if in_runs < 0.25 * high_bytes:
        page = _latin_code_page(sample)
        if page is not None:
            return page
    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=_OTHER_SCRIPTS, preemptive_behaviour=False).best()
    return best.encoding if best else "cp1252"


def _is_damaged_utf8(words: list[bytes]) -> bool:
    """A code page would turn every accent of such a file into two wrong letters."""
    valid = sum("\ufffd" not in word.decode("utf-8", "replace") for word in words)
    return valid > 0.3 * len(words)


def _latin_code_page(sample: bytes) -> str | None:
    """Western, unless another alphabet clearly fits. Statistical detectors confuse these on short texts."""
    western = sample.decode("cp1252", "replace")
    letters = {character for character in western.lower() if not character.isascii()} - set("\xa0‘’“”«»–—…€°")
    if any(letters <= set(alphabet) for alphabet in _WESTERN_LOOKALIKES):
        return "cp1252"
    for page, alphabet in _OTHER_LATIN_ALPHABETS:
        text = sample.decode(page, "replace")
        differing = {theirs for theirs, ours in zip(western, text, strict=True) if theirs != ours}
        inside_words = set(re.findall(r"(?<=[a-z])[^\sa-zA-Z](?=[a-z])", western))
        symbol_in_word = any(not character.isalpha() for character in differing & inside_words)
        if (len(differing) >= 3 or symbol_in_word) and _share_in(text, alphabet) > 0.97:
            return page
    return "cp1252" if _share_in(western, _WESTERN_LETTERS) > 0.8 else None


def _share_in(text: str, alphabet: str) -> float:
    counts = Counter(character for character in text if not character.isascii())
    allowed = alphabet + alphabet.upper() + _PUNCTUATION
    return sum(count for character, count in counts.items() if character in allowed) / counts.total()
