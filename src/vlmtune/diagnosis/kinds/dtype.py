"""An operation with no kernel for its dtype, or operands whose dtypes disagree."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from typing import Any

import torch

from .. import messages
from ..evidence.ledger import describe, dtype_name
from ..evidence.lookups import LOOKUPS
from ..report import Report, blame
from .failure import Attempt, Failure

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INDEX_ARGUMENT = {"embedding": 1, "one_hot": 0}


def explain(failure: Failure) -> Report | None:
    attempt = failure.attempt
    if failure.says("unscale FP16"):
        return _explain_scaler(failure)
    if attempt and (messages.NO_KERNEL.search(failure.message) or failure.says("unsupported ScalarType")):
        return _explain_missing_kernel(failure, attempt)
    operands = attempt.tensors if attempt else _operands_of_torch_module(failure)
    odd, usual = _odd_one(failure, operands)
    if odd is None:
        cause = (
            f"This call does not accept the dtypes that it was given: {_listed(operands) or 'see the error'}."
        )
        return blame("dtype", failure.place, cause, "Cast the operands to the dtype that the error names.")
    watcher = failure.watcher
    record, name = watcher.ledger.get(odd), watcher.modules.name_of(odd)
    place = watcher.workers.origin(record.dtype_from, dtype_name(odd.dtype)) if record else failure.place
    unseen = record is None or (record.dtype_from.op == "first use" and place is record.dtype_from.place)
    origin = "is first seen on this line" if unseen else "takes its dtype from this line"
    cause = (
        f"{name or 'A tensor'} ({describe(odd)}) {origin}, and reaches"
        f" {attempt.name if attempt else 'a module'}, which needs {usual}. The operands: {_listed(operands)}."
    )
    fix = f"Make it in {usual} here, or cast it with .to() before it is used."
    if not usual.startswith(("int", "bool")) and odd.dtype is torch.float64:
        fix += " NumPy makes float64 unless told otherwise."
    others = [watcher.ledger.get(tensor) for tensor in operands if tensor.dtype is not odd.dtype]
    related = [(failure.place, "used here")]
    related += [(other.dtype_from.place, "the other dtype comes from here") for other in others[:1] if other]
    return blame("dtype", place, cause, fix, related)


def detect(failure: Failure) -> Report | None:
    """Torch words dtype errors in many ways, but each names a type of the operands that it refuses."""
    mixed = failure.attempt and len({tensor.dtype for tensor in failure.attempt.tensors}) > 1
    about_types = re.search(r"\b(dtypes?|scalar ?type|data type|type)\b", failure.message.partition(": ")[2])
    named = re.search(r"(?i)\b(b?float\d*|half|double|long|int\d*|bool)(tensor)?\b", failure.message)
    return (
        explain(failure)
        if mixed and about_types and named and not isinstance(failure.error, TypeError)
        else None
    )


def _listed(operands: list[torch.Tensor]) -> str:
    return ", ".join(describe(tensor) for tensor in operands[:4])


def _operands_of_torch_module(failure: Failure) -> list[torch.Tensor]:
    """A few of torch's modules, such as nn.LSTM, compare dtypes in Python before they call anything."""
    variables = failure.frames[-1].f_locals if failure.frames else {}
    module, given = variables.get("self"), variables.get("input")
    if isinstance(module, torch.nn.Module) and isinstance(given, torch.Tensor):
        return [given, *list(module.parameters())[:1]]
    return []


def _odd_one(failure: Failure, operands: list[torch.Tensor]) -> tuple[torch.Tensor | None, str]:
    """The operand at fault, and the dtype that it should have."""
    name = failure.attempt.name if failure.attempt else ""
    floats = [tensor for tensor in operands if tensor.is_floating_point()]
    whole = [
        tensor for tensor in operands if tensor.dtype is not torch.bool and not tensor.is_floating_point()
    ]
    if re.search("boolean|to be bool", failure.message) and "attn_mask" not in failure.message:
        return (operands[0 if name == "where" else 1] if len(operands) > 1 else None), "bool"
    indexed = name in LOOKUPS or name in ("__getitem__", "__setitem__")
    if indexed and re.search(r"(?i)long|int64|index tensor|indices", failure.message):
        position = _INDEX_ARGUMENT.get(name, 1)
        if len(operands) > position and operands[position].dtype is not torch.int64:
            return operands[position], "int64"
    if not floats:
        return None, ""
    weights: Counter = Counter()
    for parameter in failure.watcher.modules.parameters():
        weights[parameter.dtype] += parameter.numel()
    present = [tensor.dtype for tensor in floats]
    usual = max(present, key=lambda dtype: (weights[dtype], dtype is torch.float32))
    odd = [tensor for tensor in floats if tensor.dtype is not usual] + ([] if indexed else whole)
    odd.sort(key=lambda tensor: tensor.dim() == 0)
    if indexed and not odd and failure.says("dtype"):  # integers written into floats, or the reverse
        odd = whole[1:]
    return (odd[0] if odd else None), dtype_name(usual)


def _explain_missing_kernel(failure: Failure, attempt: Attempt) -> Report:
    tensors = attempt.tensors
    named = messages.NO_KERNEL.search(failure.message)
    refused = next((t for t in tensors if named and f".{named[2]}Tensor" in t.type()), tensors[0])
    working = [
        dtype_name(d) for d in _FLOATS if d is not refused.dtype and _runs_in(d, refused.dtype, attempt)
    ]
    cause = f"{attempt.name} has no kernel for {dtype_name(refused.dtype)} on {refused.device.type}"
    cause += ", and the backward pass of this line needs one." if failure.in_backward else "."
    if working:
        cause += f" It has one for {', '.join(working)}."
    fix = "Run this one operation in float32 and cast the result back: op(x.float()).to(x.dtype)."
    if not refused.is_floating_point():
        fix = f"Cast the operand to {'a float dtype' if working else 'the dtype that this operation takes'}."
    record = failure.watcher.ledger.get(refused)
    related = [(record.dtype_from.place if record else None, "the dtype comes from here")]
    return blame("dtype", failure.place, cause, fix, related)


def _runs_in(dtype: torch.dtype, instead_of: torch.dtype, attempt: Attempt) -> bool:
    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().to(dtype if value.dtype is instead_of else value.dtype, copy=True)
        if type(value) in (list, tuple):
            return [cast(item) for item in value]
        return dtype if value is instead_of else value

    devices = list({tensor.device for tensor in attempt.tensors if tensor.is_cuda})
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            attempt.func(*cast(attempt.args), **{key: cast(value) for key, value in attempt.kwargs.items()})
    except Exception:
        return False
    return True


def _explain_scaler(failure: Failure) -> Report | None:
    watcher = failure.watcher
    halves = [p for p in watcher.modules.parameters() if p.requires_grad and p.dtype is torch.float16]
    record = watcher.ledger.get(halves[0]) if halves else None
    if record is None:
        return None
    cause = f"{len(halves)} trainable parameters became float16 here, and GradScaler needs them in float32."
    fix = "Keep trainable parameters in float32, and let autocast run the operations in float16."
    return blame("dtype", record.dtype_from.place, cause, fix, [(failure.place, "unscaled here")])
