"""Data read as the settings ask: in their task's layouts, with their options."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from vlmtune.data.options import ReadOptions
from vlmtune.data.reading import Reading, read_samples, read_texts
from vlmtune.settings.schema import Settings


def read_rows(settings: Settings, paths: Sequence[str]) -> Reading[Any]:
    options = ReadOptions(**{field.name: getattr(settings, field.name) for field in fields(ReadOptions)})
    if settings.task == "grounding":
        from vlmtune.data.grounding import read_grounding

        return read_grounding(paths, options, settings.vidor_annotation_folder)
    return read_texts(paths, options) if settings.task == "denoise" else read_samples(paths, options)
