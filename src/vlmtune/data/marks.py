"""The rules of `<image>` and `<video>`, and of the order of turns: from a draft to a Sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vlmtune.data.media_fields import MediaFields
from vlmtune.data.options import ReadOptions
from vlmtune.data.problems import RowError
from vlmtune.data.sample import IMAGE_MARK, VIDEO_MARK, Role, Sample, Turn
from vlmtune.findings import InputError
from vlmtune.media.sources import ImageSource, VideoSource

MARK = re.compile(f"({IMAGE_MARK}|{VIDEO_MARK})")
_NEWLINE_BESIDE_MARK = re.compile(r"(?<=<image>|<video>)\n|\n(?=(?:<image>|<video>)(?!\n))")
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x1f]")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Draft:
    """A row's turns and media as its layout gave them, before any rule is applied."""

    turns: list[tuple[Role, str]] = field(default_factory=list)
    images: list[ImageSource] = field(default_factory=list)
    videos: list[VideoSource] = field(default_factory=list)
    marks_are_customary: bool = True
    warnings: list[tuple[str, str, str]] = field(default_factory=list)

    def warn(self, code: str, message: str, fix: str) -> None:
        self.warnings.append((code, message, fix))


def split_marks(text: str) -> list[str]:
    """The marks and the pieces of text between them, in order, with no empty piece."""
    return [piece for piece in MARK.split(text) if piece]


def drop_newlines(text: str) -> str:
    """Each mark takes one newline with it: the one after it, or else the one before."""
    if "\n<" in text:
        return _NEWLINE_BESIDE_MARK.sub("", text)
    return text.replace("<image>\n", IMAGE_MARK).replace("<video>\n", VIDEO_MARK)


def broken_character(text: str) -> RowError | None:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    if half := _HALF_CHARACTER.search(text):
        message = f"The text has half of a character, {half[0]!a}, perhaps from a cut emoji."
        return RowError("broken-character", message, "Remove or complete it.")
    return None


def prompt_sample(
    prompt: str,
    images: Sequence[str],
    videos: Sequence[str],
    system_prompt: str | None,
    allow_urls: bool = False,
) -> Sample:
    """A sample that ends with the user's turn. Paths start at the current folder."""
    media = MediaFields(str(Path.cwd()), ReadOptions(allow_urls=allow_urls))
    try:
        draft = Draft([("user", prompt)])
        draft.images = [image for image in map(media.image, images) if image]
        draft.videos = [video for video in map(media.video, videos) if video]
        if len(draft.images) + len(draft.videos) < len(images) + len(videos):
            raise RowError("bad-media-field", "The path of a picture or video is empty.", "Give its path.")
        if system_prompt:
            draft.turns.insert(0, ("system", system_prompt))
        sample, errors = finish(draft, "prompt", 1, last_role="user")
    except RowError as error:
        errors = [error]
    if errors:
        raise InputError(*(error.at() for error in errors))
    return sample


def finish(draft: Draft, file: str, row: int, last_role: Role = "assistant") -> tuple[Sample, list[RowError]]:
    """The sample, which is of use only if there are no errors. Warnings are added to the draft."""
    errors = []
    turns = []
    image_marks = video_marks = 0
    for role, text in draft.turns:
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        if not text.replace("\n", "").isprintable():
            if error := broken_character(text):
                errors.append(error)
            if control := _CONTROL_CHARACTER.search(text):
                message = f"The {role} text has the invisible character {control[0]!a}, which is trained on."
                draft.warn("control-character", message, "Remove it, unless it is meant.")
        if IMAGE_MARK in text or VIDEO_MARK in text:
            image_marks += text.count(IMAGE_MARK)
            video_marks += text.count(VIDEO_MARK)
            text = drop_newlines(text)
            if role != "user":
                message = f"The {role} text has an {IMAGE_MARK} or {VIDEO_MARK} mark."
                errors.append(RowError("mark-misplaced", message, "Put marks only in the user's turns."))
        turns.append(Turn(role, text))
    if image_marks == video_marks == 0 and (draft.images or draft.videos):
        _add_marks(turns, draft)
    elif image_marks != len(draft.images) or video_marks != len(draft.videos):
        errors.append(_mismatch(image_marks, video_marks, draft))
    errors += _turn_errors(turns, last_role)
    return Sample(file, row, tuple(turns), tuple(draft.images), tuple(draft.videos)), errors


def _add_marks(turns: list[Turn], draft: Draft) -> None:
    for place, turn in enumerate(turns):
        if turn.role == "user":
            turns[place] = Turn(
                "user", IMAGE_MARK * len(draft.images) + VIDEO_MARK * len(draft.videos) + turn.text
            )
            break
    if draft.marks_are_customary:
        message = "The row has media but no marks, so they were put at the start of the first question."
        draft.warn("marks-added", message, f"Write {IMAGE_MARK} or {VIDEO_MARK} where each belongs.")


def _mismatch(image_marks: int, video_marks: int, draft: Draft) -> RowError:
    counts = [
        f"{_count(marks, mark + ' mark')} but {_count(len(media), noun)}"
        for mark, marks, noun, media in (
            (IMAGE_MARK, image_marks, "image", draft.images),
            (VIDEO_MARK, video_marks, "video", draft.videos),
        )
        if marks != len(media)
    ]
    fix = f"Write one {IMAGE_MARK} for each image and one {VIDEO_MARK} for each video."
    if not draft.images and not draft.videos:
        fix = "Name the media under `image` or `video` (or set columns), or remove the marks."
    return RowError("mark-mismatch", f"There are {', and '.join(counts)}.".replace("are 1 ", "is 1 "), fix)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _turn_errors(turns: list[Turn], last_role: Role) -> list[RowError]:
    errors: list[RowError] = []
    fix = "After an optional system turn, let user and assistant alternate, and end with the assistant."
    due = "user"
    for number, turn in enumerate(turns, 1):
        if number == 1 and turn.role == "system":
            continue
        if turn.role != due:
            message = f"Turn {number} is the {turn.role}'s, where the {due}'s is due."
            return [*errors, RowError("turn-order", message, fix)]
        if not turn.text or turn.text.isspace():
            if due == "user":
                message = f"The question (turn {number}) has neither text nor media."
                errors.append(RowError("empty-question", message, "Write the question, or remove the row."))
            else:
                message = f"The answer (turn {number}) is empty."
                errors.append(RowError("empty-answer", message, "Write the answer, or remove the row."))
        due = "assistant" if due == "user" else "user"
    if not turns or turns[-1].role != last_role:
        errors.append(RowError("turn-order", "The dialogue does not end with an answer.", fix))
    return errors
