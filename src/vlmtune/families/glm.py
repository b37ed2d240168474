"""GLM-4.xV and GLM-OCR, which write a video as pictures with a time after each."""

from collections.abc import Sequence
from typing import Any

import torch

from vlmtune.families import boxes
from vlmtune.families.image_size import limit_area
from vlmtune.families.qwen import MERGER, TAKES, TOWER, QwenVL
from vlmtune.families.spec import Kind, Tensors


class Glm(QwenVL):
    def limit_image_size(self, processor: Any, config: Any, pixels: int) -> bool:
        # A picture counts as two frames, and a video's limit covers all of its frames together.
        images = processor.image_processor
        limit_area(images, images.temporal_patch_size * pixels**2)
        return True

    def choose_frames(self, videos: Any, count: int, fps: float | None) -> None:
        # Its processors take no count, and fail without a rate.
        videos.do_sample_frames, videos.fps = True, fps or videos.fps

    def grid_arguments(
        self, config: Any, ids: torch.Tensor, geometries: Sequence[tuple[Kind, Tensors]]
    ) -> Tensors:
        grids = [grid for _, each in geometries for name, grid in each.items() if name.endswith("grid_thw")]
        frames = [[1, *size] for grid in grids for count, *size in grid.tolist() for _ in range(count)]
        as_pictures: list[tuple[Kind, Tensors]] = [("image", {"image_grid_thw": torch.tensor(frames)})]
        return super().grid_arguments(config, ids, as_pictures if frames else [])


FAMILIES = (
    Glm("GLM-4.1V, 4.5V, 4.6V", ("glm4v", "glm4v_moe", "glm46v"), TAKES, TOWER, (MERGER,), boxes=boxes.GLM),
    Glm("GLM-OCR", ("glm_ocr",), TAKES, TOWER, (MERGER,)),
)
