"""One small data set, what it must be read as, and ways to write it."""

import csv
import io
import json

from vlmtune.data.layouts.reader import DialogueReader
from vlmtune.data.layouts.texts import TextReader
from vlmtune.data.options import ReadOptions
from vlmtune.data.reading import RowReader

ROWS = [
    ("pics/a.jpg", "What is on the café's sign?", 'It says "Open", in red; [sic,]'),
    ("pics/b.png", "How many dogs?", "3"),
    (None, "What does it cost, in €?", "1.50"),
    ("c.jpg", "Describe it.", "Two lines:\nMüller's shop"),
]


def expected(folder):
    return [
        (
            row,
            [("user", "<image>" * bool(image) + question), ("assistant", answer)],
            [str(folder / image)] if image else [],
        )
        for row, (image, question, answer) in enumerate(ROWS, 1)
    ]


def understood(reading):
    assert [str(finding) for finding in reading.findings if finding.severity == "error"] == []
    return [
        (sample.row, turns_of(sample), [medium.location for medium in sample.media])
        for sample in reading.samples
    ]


def turns_of(sample):
    return [(turn.role, turn.text) for turn in sample.turns]


def codes(reading):
    return [(finding.row, finding.code) for finding in reading.findings]


def read_samples(paths, options):
    return RowReader(options, DialogueReader).read(paths)


def read_texts(paths, options):
    return RowReader(options, TextReader).read(paths)


def read(path, content=None, **options):
    """Writes `content`, if there is any, and reads the file. A list is written as JSON Lines."""
    if isinstance(content, list):
        content = json_lines(content)
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_samples([str(path)], ReadOptions(**options))


def dialogue(question, answer, **fields):
    return {
        **fields,
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}],
    }


def llava(image, question, answer):
    return dialogue(f"<image>\n{question}", answer, image=image) if image else dialogue(question, answer)


def plain(image, question, answer):
    return {"image": image, "question": question, "answer": answer}


def records(layout=llava):
    return [layout(*row) for row in ROWS]


def json_text(value, indent=2):
    return json.dumps(value, indent=indent, ensure_ascii=False)


def json_lines(rows):
    return "".join(json_text(row, None) + "\n" for row in rows)


def table(rows=ROWS, header=("image", "question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()
