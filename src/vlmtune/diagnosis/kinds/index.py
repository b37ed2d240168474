"""An index outside its table."""

from __future__ import annotations

from ..evidence.lookups import LOOKUPS, find_bad_index
from ..report import Report, blame
from .failure import Failure


def explain(failure: Failure) -> Report | None:
    attempts = [attempt for attempt in (failure.op, failure.call) if attempt and attempt.name in LOOKUPS]
    if not attempts:
        return _explain_plain_subscript(failure)
    attempt = attempts[0]
    args = attempt.args
    if attempt is failure.call:  # Python's arguments are ordered as the kernel's only for this one
        args = (*args, *attempt.kwargs.values()) if attempt.name == "one_hot" else ()
    bad = find_bad_index(attempt.name, args) if args else None
    if bad is None:
        return None
    watcher, lookup = failure.watcher, bad.lookup
    record = watcher.ledger.get(lookup.indices)
    made = record.origin(of_lowest=bad.value < 0) if record else None
    end = "low" if bad.value < 0 else "high"
    origin = watcher.workers.origin(made, end, abs(bad.value)) if made else None
    name = None if lookup.table is None else watcher.modules.name_of(lookup.table)
    cause = (
        f"Index {bad.value} reaches {attempt.name}, and {name or 'the table'} has {lookup.size} {lookup.unit}"
        f" (0 to {lookup.size - 1})."
    )
    table = None if lookup.table is None else watcher.ledger.made(lookup.table)
    related = [(failure.place, "used here"), (table, "the table is made here")]
    for event, ids in watcher.added_tokens:
        if bad.value in ids and _is_vocabulary(name, lookup.unit):
            cause += " That id is a token which this line added to the tokenizer."
            fix = "Call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
            return blame("index-range", event.place, cause, fix, [(origin, "put in a tensor here"), *related])
    if bad.value < 0:
        fix = "Replace this marker before the lookup (clamp it, then mask the result), or name it as ignore_index."
    elif lookup.unit == "classes":
        fix = f"Number the labels from 0, or give the model at least {bad.value + 1} outputs."
    else:
        fix = f"Keep these indices below {lookup.size}, or give the table at least {bad.value + 1} entries."
    if made:
        unseen = made.op == "first use" and origin is made.place
        cause += (
            " It is first seen here, having been made out of the doctor's sight."
            if unseen
            else " It was made here."
        )
    return blame("index-range", origin, cause, fix, related)


def _is_vocabulary(table_name: str | None, unit: str) -> bool:
    return unit in ("embedding rows", "classes") and not any(w in (table_name or "") for w in ("pos", "wpe"))


def _explain_plain_subscript(failure: Failure) -> Report | None:
    """A Python int, or a tensor of one element, which torch reads as an int."""
    call = failure.call
    if not (call and failure.says("is out of bounds for dimension")):
        return None
    records = [
        failure.watcher.ledger.get(tensor) for tensor in call.tensors[1:] if not tensor.is_floating_point()
    ]
    place = next((record.high.event.place for record in records if record and record.high), failure.place)
    cause = f"{failure.message.partition(': ')[2]}: the tensor's shape is {list(call.tensors[0].shape)}."
    related = [
        (failure.place, "used here"),
        (failure.watcher.ledger.made(call.tensors[0]), "the table is made here"),
    ]
    return blame("index-range", place, cause, "Keep the index within that dimension.", related)
