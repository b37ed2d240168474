"""The settings that the readers of data take."""

from dataclasses import fields

from vlmtune.data.options import ReadOptions
from vlmtune.settings.schema import Settings


def read_options(settings: Settings) -> ReadOptions:
    return ReadOptions(**{field.name: getattr(settings, field.name) for field in fields(ReadOptions)})
