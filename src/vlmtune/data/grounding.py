"""From paths to grounding samples, with every problem found in one pass. No video is opened."""

from typing import Any

from vlmtune.data.grounding_layouts import GroundingLayouts
from vlmtune.data.grounding_sample import GroundingSample
from vlmtune.data.options import ReadOptions
from vlmtune.data.reading import RowReader
from vlmtune.media.sources import VIDEO_SUFFIXES


def grounding_reader(options: ReadOptions, vidor_folder: str | None) -> RowReader[GroundingSample]:
    trajectories: dict[str, Any] = {}

    def published_rows(document: dict[str, Any]) -> list[Any] | None:
        """Converted VidSTG has a table of trajectories beside its rows. Raw HC-STVG keys each by its video."""
        if isinstance(document.get("trajectories"), dict) and isinstance(document.get("videos"), list):
            trajectories.update(document["trajectories"])
            return document["videos"]
        if any(name.lower().endswith(VIDEO_SUFFIXES) for name in document):
            return [
                {"video_path": name} | row if isinstance(row, dict) else row for name, row in document.items()
            ]
        return None

    return RowReader(
        options,
        lambda folder, own: GroundingLayouts(folder, own, vidor_folder, trajectories),
        published_rows,
    )
