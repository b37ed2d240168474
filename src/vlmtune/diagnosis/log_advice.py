"""What the numbers in an error message mean, and its likely causes in order."""

from __future__ import annotations

import re

from . import messages

Advice = tuple[str, list[str]]  # what the message means; likely causes, each with its fix


def advise(kind: str, text: str) -> tuple[str, str]:
    """The cause and the fix for a report on a flattened log."""
    meaning, likely = _ADVISERS.get(kind, _unknown)(text)
    numbered = [f"{number}. {cause}" for number, cause in enumerate(likely, 1)]
    cause = "\n".join([meaning, "Likely causes, in order:", *numbered] if likely else [meaning])
    launcher = "torchrun ... -m vlmtune" if _is_distributed(text) else "vlmtune"
    return cause, (
        f"To see the line at fault, run `{launcher} doctor train.py ARGS` with the failing script. Add"
        " `--python EXE` before the script to keep its own environment."
    )


def _is_distributed(text: str) -> bool:
    return bool(
        re.search(
            r"parallel[/\\]distributed\.py|DistributedDataParallel|torch[./\\]distributed|NCCL|gloo|torchrun",
            text,
        )
    )


def _inplace_saved(text: str) -> Advice:
    meaning = "A tensor that autograd saved for the backward pass was overwritten before that pass ran."
    activation = (
        "An in-place operation on an activation (+=, x[i] = ..., inplace=True): write it out of place."
    )
    step = (
        "optimizer.step() ran between a forward pass and its backward pass (two losses, a GAN, or"
        " retain_graph=True across steps): call every backward first, or detach what is carried over."
    )
    buffer = (
        "DistributedDataParallel rewrote a buffer (position or token-type ids, BatchNorm statistics) at the start"
        " of a second forward pass: pass broadcast_buffers=False, or clone() the buffer where it is used."
    )
    saved = messages.SAVED_TENSOR.search(text)
    if saved is None:
        return meaning, [activation, step]
    writes, maker = int(saved["found"]) - int(saved["expected"]), saved["maker"] or ""
    meaning += (
        f" It is a {saved['type']} of shape [{saved['shape']}]. Its version counts in-place writes: saved at"
        f" {saved['expected']} and found at {saved['found']}, it was written {writes} more time(s)."
    )
    if re.search("Long|Int", saved["type"]):
        meaning += " Integer tensors are saved as indices, most often by an embedding."
        ids = "Token ids or labels were edited in place after the lookup (labels = input_ids): clone() them."
        is_buffer = _is_distributed(text) or saved["expected"] != "0" or saved["shape"].startswith("1,")
        return meaning, [buffer, ids] if is_buffer else [ids, buffer]
    if not maker and "," not in saved["shape"] and saved["expected"] != "0":
        meaning += " A vector with no history is usually a normalisation layer's weight or statistics."
        return meaning, [buffer, step] if _is_distributed(text) or "Norm" in text else [step, buffer]
    if saved["expected"] != "0" and (not maker or re.match("TBackward|AsStrided|T$", maker)):
        return meaning + " A transposed or often-written tensor is usually a layer's weight.", [
            step,
            activation,
        ]
    if maker:
        meaning += f" The message names {maker} as the last operation on it."
    if re.match("Softmax|Relu|Sigmoid|Tanh|Exp", maker):
        activation = (
            f"{maker} needs its own output, and the next operation changed that in place (dropout with"
            " inplace=True, +=, masked_fill_): write it out of place."
        )
    return meaning, [activation, step]


def _inplace_leaf(text: str) -> Advice:
    if "leaf" not in text:
        meaning = "An in-place write hit a view whose history autograd cannot rebuild."
        return meaning, [
            "The view comes from split, chunk, unbind, a custom Function or no_grad: clone() it."
        ]
    embeddings = (
        "Features are assigned into frozen embeddings that enable_input_require_grads() or gradient"
        " checkpointing made a leaf: clone() the embeddings first."
    )
    parameter = "A parameter is changed with gradients on: change it under torch.no_grad()."
    meaning = (
        "An in-place write hit a leaf: a tensor that requires grad and was computed from none that does."
    )
    return meaning, [embeddings, parameter] if re.search("embed|hidden_states", text) else [
        parameter,
        embeddings,
    ]


def _graph_freed(text: str) -> Advice:
    return "A backward pass reached a part of the graph whose saved tensors an earlier one had freed.", [
        "A state, a running loss or a cached tensor is carried into the next step: detach() it.",
        "Two losses share part of a graph: add them and call backward once, or detach the shared tensor.",
        "Something trainable is computed once, before the loop: compute it in every step.",
    ]


def _no_grad_path(text: str) -> Advice:
    if re.search("(?i)inference tensor", text):
        return "A tensor made under torch.inference_mode() was used in training.", [
            "Features or targets are computed under inference_mode: use torch.no_grad(), or clone() them.",
            "A model filled a cache during an evaluation under inference_mode: evaluate under no_grad.",
        ]
    likely = [
        "The loss is computed under no_grad, or from detach(), item(), numpy() or argmax: keep the graph.",
        "Every parameter behind the loss is frozen (an adapter loaded without is_trainable=True): unfreeze it.",
    ]
    checkpointing = (
        "Reentrant gradient checkpointing is fed by frozen embeddings: pass use_reentrant=False, or call"
        " model.enable_input_require_grads()."
    )
    shown = re.search("None of the inputs have requires_grad|peft|trainer.py", text)
    likely.insert(0 if shown else 2, checkpointing)
    return "No path of differentiable operations leads from the loss to the tensors to be trained.", likely


def _dtype(text: str) -> Advice:
    missing = messages.NO_KERNEL.search(text)
    if missing:
        likely = [
            "The model runs in a dtype that this operation lacks: run it in float32, op(x.float()).to(x.dtype).",
            "The torch release is older than the kernel: use float32 or float16 there, or a newer torch.",
        ]
        if missing[2] == "Half" and "cuda" not in missing[1].lower():
            likely.insert(
                0, "A float16 model is running on the CPU: move it to the GPU, or load it in float32."
            )
        if missing[2] not in ("Half", "BFloat16"):
            likely = [
                f"An operand is {missing[2]} where the operation takes another dtype: cast that operand."
            ]
        return f"The kernel {missing[1]} does not exist for the dtype {missing[2]} on that device.", likely
    if "unscale FP16" in text:
        return "GradScaler met float16 gradients.", ["Trainable weights are float16: keep them in float32."]
    found = messages.find("dtype", text)
    nearby = text[max(found.start() - 80, 0) : found.end() + 120] if found else ""
    named = dict.fromkeys(
        re.findall(r"(?i)\b(bfloat16|float\d*|half|double|long|int\d*|bool|byte)(?:tensor|type)?\b", nearby)
    )
    likely = [
        "A new head, a projector or an input is float32 beside a half-precision model: cast it to model.dtype.",
        "An operation upcast to float32, and its result was not cast back.",
    ]
    if re.search("(?i)double|float64", nearby):
        likely.insert(0, "The data comes from NumPy, whose default is float64 (Double): call .float() on it.")
    if re.search("(?i)long|int64", nearby):
        likely.insert(
            0, "Indices and class labels must be int64 (Long), and other targets floats: cast them."
        )
    return (
        f"An operation got dtypes that do not go together{': ' if named else ''}{', '.join(named)}.",
        likely,
    )


def _index_range(text: str) -> Advice:
    tokens = "A token was added without model.resize_token_embeddings(len(tokenizer)): resize the table."
    positions = "A sequence is longer than the table of positions: truncate it."
    markers = "A marker such as -100 or -200 reached an embedding or a gather: replace it first."
    labels = (
        "The labels do not run from 0 to the number of classes minus 1: renumber them, or widen the head."
    )
    meaning = "An index lies outside the table that it selects from."
    sized = re.search(r"index (-?\d+) is out of bounds for dimension (\d+) with size (\d+)", text)
    target = re.search(r"Target (-?\d+) is out of bounds", text)
    if sized:
        meaning = f"Index {sized[1]} was used on dimension {sized[2]}, which has {sized[3]} entries."
    if target:
        meaning = f"The label {target[1]} is not one of the model's classes."
    if "device-side assert" in text:
        meaning += (
            " CUDA reports this late, so the traceback may show an innocent line; a NaN can trip it too."
        )
    if target or "n_classes" in text:
        return meaning, [labels, "Padding is marked with another value than the loss's ignore_index.", tokens]
    if sized and sized[1].startswith("-"):
        return meaning, [markers]
    return meaning, [positions, tokens, markers] if re.search("position_emb|wpe", text) else [
        tokens,
        positions,
        markers,
        labels,
    ]


def _media_mismatch(text: str) -> Advice:
    truncated = "Truncation cut off placeholders: raise the length limit, or use smaller images."
    unexpanded = (
        "The text did not go through the model's processor, which repeats each mark once for each feature."
    )
    missing = "A row has an image and no mark for it in its text: add one."
    extra = "A row has more marks than images, perhaps a literal <image> in its text: remove the extra ones."
    settings = (
        "The processor and the model disagree on the features for each image (patch_size, image size,"
        " vision_feature_select_strategy, num_additional_image_tokens): load both from one checkpoint."
    )
    counts = messages.media_counts(text)
    old = re.search(
        r"number of image tokens is (\d+) while the number of images? given to the model is (\d+)", text
    )
    shapes = re.search(r"value tensor of shape \[(\d+), \d+\].{0,60}shape \[(\d+), \d+\]", text)
    if old:
        meaning = f"The text has {old[1]} placeholders for {old[2]} images."
        return meaning, [truncated, settings, extra] if int(old[1]) > 8 * int(old[2]) else [
            extra,
            missing,
            truncated,
        ]
    counts = counts or (shapes and (int(shapes[2]), int(shapes[1]))) or None
    if counts is None:
        return "The text's placeholders and the media's features differ in number.", [
            truncated,
            extra,
            settings,
        ]
    slots, features = counts
    meaning = f"The text has {slots} placeholder tokens, and the media gave {features} features to put there."
    if slots == 0:
        return meaning, [missing, truncated, unexpanded]
    if slots > features:
        return meaning, [extra, settings] if features == 0 or slots >= 1.2 * features else [settings, extra]
    if slots * 16 <= features:
        return meaning, [unexpanded, truncated]
    return meaning, [settings, truncated] if features - slots <= 4 else [truncated, missing, settings]


def _non_finite(text: str) -> Advice:
    likely = [
        "float16 overflowed: use bfloat16 or float32.",
        "A batch has no labels left after truncation, so its mean loss is 0 / 0: raise the length limit.",
        "A log, sqrt or division met zero, or a softmax met a fully masked row: clamp the input.",
        "The learning rate is too high, or the data holds NaN.",
    ]
    node = re.search(r"Function '(\w+)' returned nan values in its (\d+)th output", text)
    if node:
        meaning = (
            f"{node[1]} returned NaN as the gradient of its input {node[2]}; the NaN may be older than that."
        )
        return meaning, [likely[2], *likely[:2], likely[3]]
    return "A NaN or an infinity reached the loss, a gradient or the model's output.", likely


def _distributed(text: str) -> Advice:
    unused, twice = messages.UNUSED_INDICES.search(text), messages.READY_TWICE.search(text)
    if "finished reduction" in text:
        meaning = "DistributedDataParallel was still waiting for gradients from the previous step."
        if unused:
            meaning += f" Counting trainable parameters from 0, these got none: {unused[1].strip()[:200]}."
        return meaning, [
            "Some trainable part is never used (a pooler, a tower's last layer): freeze or remove it.",
            "A part is used only by some batches (no image in this one): pass find_unused_parameters=True.",
        ]
    if twice or "ready only once" in text:
        which = f"Parameter {twice[2] or twice[1]}" if twice else "A parameter"
        return f"{which} got its gradient twice in one step.", [
            "Reentrant checkpointing, with a reused module or find_unused_parameters: pass use_reentrant=False.",
            "The parameter is also used outside the wrapper's forward: move that use inside.",
        ]
    meaning = "A rank waited for the others in a collective call, and they did not make the same call."
    work = re.search(r"SeqNum=(\d+), OpType=(\w+).{0,120}?Timeout\(ms\)=(\d+)", text)
    if work:
        meaning += f" It was collective number {work[1]}, {work[2]}, and it waited {int(work[3]) // 1000} s."
    return meaning, [
        "Another rank failed first, or was killed for memory: find the earliest error of all ranks.",
        "Only some ranks make a call (logging, saving or evaluation under `if rank == 0`): make it on all.",
        "The ranks have different numbers of batches, or skip different ones: even them out.",
    ]


def _checkpoint_recompute(text: str) -> Advice:
    meaning = "A checkpointed block saved other tensors when it was recomputed than in the forward pass."
    shapes = re.search(
        r"saved metadata:.{0,30}?(\[[\d, ]*\]).{0,120}?recomputed metadata:.{0,30}?(\[[\d, ]*\])", text
    )
    if shapes:
        meaning += f" The first of them had shape {shapes[1]}, and then {shapes[2]}."
    likely = [
        "The block appends to a key/value cache: pass use_cache=False.",
        "It branches on a flag or on Python's random numbers: decide outside the block.",
        "Its weights are sharded or cast between the runs (ZeRO-3, FSDP): try use_reentrant=True.",
    ]
    return meaning, [likely[2], *likely[:2]] if shapes and shapes[2] in ("[0]", shapes[1]) else likely


def _out_of_memory(text: str) -> Advice:
    size = r"([\d.]+ (?:bytes|[KMGT]iB))"
    figures = [
        (rf"[Tt]ried to allocate {size}", "The failing request was for {}."),
        (rf"{size} total capacity|total capac\w+ of {size}", "The device has {}."),
        (rf"{size} already allocated|{size} is allocated by PyTorch", "Live tensors held {}."),
        (
            rf"{size} is reserved by PyTorch but unallocated",
            "Another {} was cached in pieces too small to use.",
        ),
    ]
    sentences = [words.format(m[1] or m[2]) for pattern, words in figures if (m := re.search(pattern, text))]
    first = (
        "Memory ran out."
        if messages.find("out-of-memory", text)
        else "The process was killed, most often for memory."
    )
    return " ".join([first, *sentences]), [
        "The batch, the sequences or the images are too large: shrink them, or turn on gradient checkpointing.",
        "If it fails only after many steps, tensors are kept with their graphs: keep item() or detach().",
        "Evaluation runs without torch.no_grad(), or another process shares the device.",
    ]


def _unknown(text: str) -> Advice:
    errors = re.findall(r"\b\w*(?:Error|Exception): .{1,200}", text)
    return "This is not a failure that the doctor knows." + (
        f" The log says: {errors[0]}" if errors else ""
    ), []


_ADVISERS = {
    "inplace-saved": _inplace_saved,
    "inplace-leaf": _inplace_leaf,
    "graph-freed": _graph_freed,
    "no-grad-path": _no_grad_path,
    "dtype": _dtype,
    "index-range": _index_range,
    "media-mismatch": _media_mismatch,
    "non-finite": _non_finite,
    "distributed": _distributed,
    "checkpoint-recompute": _checkpoint_recompute,
    "out-of-memory": _out_of_memory,
}
