"""TubeDETR's four losses, and the interval that its start and end logits choose."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou_loss

from vlmtune.architectures.tubedetr.config import TubeDetrConfig
from vlmtune.architectures.tubedetr.model import TubeDetrOutput

EPSILON = 1e-6


@dataclass(frozen=True)
class Targets:
    """The truth for a batch. Sums are divided by the whole step's counts, so batches of a step add up."""

    intervals: Tensor  # [clips, 2]: the first and last frame of the tube, both included
    boxes: Tensor  # [frames in all tubes, 4], clip by clip, in the form of TubeDetrOutput.boxes
    spans: Tensor  # [clips]: how many frames the start and end loss is averaged over, padding included
    step_boxes: int
    step_clips: int

    def to(self, device: torch.device) -> "Targets":
        intervals, boxes, spans = (tensor.to(device) for tensor in (self.intervals, self.boxes, self.spans))
        return Targets(intervals, boxes, spans, self.step_boxes, self.step_clips)


def loss_terms(output: TubeDetrOutput, targets: Targets, sigma: float) -> dict[str, Tensor]:
    """Each loss, unweighted, with one value for each decoder layer."""
    times = torch.arange(output.frame_mask.shape[1], device=output.frame_mask.device)
    in_tube = (times >= targets.intervals[:, :1]) & (times <= targets.intervals[:, 1:])

    boxes = output.boxes[:, in_tube]
    true_boxes = targets.boxes.expand_as(boxes)
    corners = (box_convert(each, "cxcywh", "xyxy") for each in (boxes, true_boxes))
    return {
        "bbox": (boxes - true_boxes).abs().sum((1, 2)) / targets.step_boxes,
        "giou": generalized_box_iou_loss(*corners, eps=1e-12).sum(1) / targets.step_boxes,
        "sted": _start_end_loss(output, targets, times, sigma) / targets.step_clips,
        "guided_attn": _guided_attention_loss(output, in_tube) / targets.step_clips,
    }


def total_loss(terms: dict[str, Tensor], config: TubeDetrConfig) -> Tensor:
    weights = {
        "bbox": config.bbox_loss_coef,
        "giou": config.giou_loss_coef,
        "sted": config.sted_loss_coef,
        "guided_attn": config.guided_attn_loss_coef * config.guided_attn,
    }
    by_layer = torch.stack([weights[name] * term for name, term in terms.items()]).sum(0)
    return by_layer.sum() if config.aux_loss else by_layer[-1]


def best_intervals(output: TubeDetrOutput) -> list[tuple[int, int]]:
    """Each clip's likeliest first and last frame. They differ, unless the clip has only one."""
    start, end = _mask_padding(output)[-1].log_softmax(1).unbind(-1)
    length = start.shape[1]
    ordered = torch.ones(length, length, dtype=torch.bool, device=start.device).triu(1)
    scores = (start[:, :, None] + end[:, None, :]).masked_fill(~ordered, -torch.inf)
    return [divmod(best, length) for best in scores.flatten(1).argmax(1).tolist()]


def _mask_padding(output: TubeDetrOutput) -> Tensor:
    return output.start_end_logits.masked_fill(~output.frame_mask[..., None], -torch.inf)


def _start_end_loss(output: TubeDetrOutput, targets: Targets, times: Tensor, sigma: float) -> Tensor:
    """Divergence of the predicted start and end from bell curves around the true ones."""
    bell = torch.exp(-((times[:, None] - targets.intervals[:, None]) ** 2) / (2 * sigma**2)) + EPSILON
    in_span = (times < targets.spans[:, None])[..., None]
    wanted = bell / (bell * in_span).sum(1, keepdim=True)
    predicted = _mask_padding(output).softmax(2)
    divergence = predicted * ((predicted + EPSILON) / wanted).log()
    return (divergence.sum((2, 3)) / targets.spans).sum(1)


def _guided_attention_loss(output: TubeDetrOutput, in_tube: Tensor) -> Tensor:
    outside = output.frame_mask & ~in_tube
    # Dropout scales the weights that it keeps, and one above 1 would make the logarithm undefined.
    cost = -(1 - output.time_attention.clamp(max=1) + EPSILON).log()
    by_query = (cost * output.frame_mask[:, None]).sum(3)
    return ((by_query * outside).sum(2) / (outside.sum(1) + EPSILON)).sum(1)
