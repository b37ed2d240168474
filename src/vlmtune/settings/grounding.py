"""The settings that only `--task grounding` reads."""

from pydantic import BaseModel, Field


class GroundingSettings(BaseModel):
    """Video grounding"""

    grounding_backbone: str = Field(
        "microsoft/resnet-101",
        description="The pretrained ResNet that `--model_id tubedetr` starts from: a hub name or a folder.",
    )
    grounding_text_encoder: str = Field(
        "FacebookAI/roberta-base",
        description="The pretrained text encoder that `--model_id tubedetr` starts from; "
        "it also supplies the tokenizer of a checkpoint that has none.",
    )
    grounding_resolution: int | None = Field(
        None,
        ge=16,
        le=4096,
        description="The short side of a frame in pixels; by default the model's own, or 224.",
    )
    grounding_max_frames: int | None = Field(
        None,
        ge=2,
        le=10_000,
        description="The most frames taken from one clip; by default the model's own, or 200.",
    )
    vidor_annotation_folder: str | None = Field(
        None,
        description="The folder of VidOR files that raw VidSTG annotations need; by default the data file's.",
    )
