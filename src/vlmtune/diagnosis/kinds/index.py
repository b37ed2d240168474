"""An index outside its table."""

from __future__ import annotations

import ast
from contextlib import suppress

import torch
from torch.utils.data import DataLoader

from ..evidence.batches import entries
from ..evidence.lookups import LOOKUPS, BadIndex, find_bad_index
from ..evidence.sizes import PARAMETER, Size
from ..evidence.targets import IGNORED
from ..places import MODULE_CALL, USER, Event
from ..report import Report, blame
from ..source import columns, deciding, edits, flow
from ..source.project import key_of, project
from ..source.syntax import Code, users_code_at
from .deciders import Verdict, decider, layout
from .failure import Failure

_ROWS_READ = 200
_POSITION_COUNTS = ("max_position_embeddings", "n_positions")
_VOID_PIXEL = 255  # segmentation masks mark unlabelled pixels with the highest byte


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
    name = None if lookup.table is None else watcher.modules.name_of(lookup.table)
    cause = (
        f"Index {bad.value} reaches {attempt.name}, and {name or 'the table'} has {lookup.size} {lookup.unit}"
        f" (0 to {lookup.size - 1})."
    )
    # A loss hands its kernel the log-probabilities, which no call of the program has made.
    table = failure.call.tensors[0] if failure.call and lookup.ignored is not None else lookup.table
    sizes = None if table is None else layout(watcher, table, failure.event)
    size = (
        next((size for size in sizes.sizes[lookup.unit == "classes" :] if size.value == lookup.size), None)
        if sizes
        else None
    )
    made = made or failure.event
    if bad.value < 0:
        verdict = _of_marker(failure, bad, made)
    else:
        verdict = (
            _of_position(failure, bad, made, size)
            or _of_added_token(failure, bad, size)
            or _of_void_pixel(failure, bad)
            or _of_table(failure, bad, made, size)
        )
    verdict = verdict or _of_value(failure, bad, made)
    found = decider(size) if size else None
    related = [
        (failure.place, "used here"),
        (made.place, "the index is made here"),
        (found.code if found else size.event.place if size else None, "the size is decided here"),
    ]
    return blame("index-range", verdict.at, f"{cause} {verdict.why}", verdict.fix, related, verdict.diff)


def _loss(failure: Failure) -> Code | None:
    """The user's call that takes the loss's options: the function's, or the construction of its module."""
    module = failure.place.module if failure.place.frames[0].role == MODULE_CALL else None
    place = module.built if module else failure.place
    code = users_code_at(place) if place and place.lines[:1] == (place.user_line(),) else None
    return code.call("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss") if code else None


def _of_marker(failure: Failure, bad: BadIndex, made: Event) -> Verdict | None:
    """A negative number that marks padding."""
    lookup, code = bad.lookup, deciding.users_code(made.place)
    if lookup.ignored is not None:
        loss = _loss(failure)
        why, fix = f"The loss ignores {lookup.ignored}, and not {bad.value}.", "Use one number for both."
        if loss and bad.value == IGNORED:
            return Verdict(
                loss.argument("ignore_index") or loss,
                why,
                fix,
                edits.set_keyword(loss, "ignore_index", IGNORED),
            )
        near = (
            part
            for part in flow.backward_slice(code and code.statement, ast.UnaryOp, ast.Name, ast.Attribute)
            if _is_a_value(part)
        )
        chain = flow.giving(bad.value, near)
        marker = flow.setting(chain) if chain else None
        return Verdict(marker, why, fix, edits.replace(marker, lookup.ignored)) if marker else None
    own = failure.users_code
    if own and bad.value == IGNORED and lookup.unit != "embedding rows":
        call = own.call("gather", "one_hot", "scatter", "scatter_")
        position = 0 if call is None or call.name == "one_hot" else 2 if flow.module_called(call) else 1
        indices = call and (call.argument("index") or call.argument(None, position))
        why = "This line looks up labels in which padding is still marked."
        return Verdict(
            own, why, "Clamp them to 0 here, and mask the result.", edits.call_on(indices, "clamp(min=0)")
        )
    alias = _alias(code)
    if alias:
        why = "This line gives the ids a second name, so that masking the labels overwrites them."
        return Verdict(alias, why, "Copy them.", edits.call_on(alias, "clone()"))
    shaped = layout(failure.watcher, lookup.indices, failure.event)
    if shaped and shaped.event.place.is_users and shaped.event.clock > made.clock and bad.value == IGNORED:
        shifting = users_code_at(shaped.event.place)
        why, fix = (
            "This line makes inputs of labels in which padding is still marked.",
            "Put the padding token there.",
        )
        return Verdict(shifting, why, fix, edits.call_on(edits.value_of(shifting), "clamp(min=0)"))
    name = failure.keyword_of(lookup.indices)
    given = project().settings(name)[:1] if name and name != "input_ids" else []
    if given and bad.value == IGNORED:
        why = f"This line passes labels, in which padding is still marked, as `{name}`."
        return Verdict(
            given[0],
            why,
            "Leave it to the model, or put the padding token there.",
            edits.call_on(given[0], "clamp(min=0)"),
        )
    return None


def _is_a_value(code: Code) -> bool:
    """As opposed to a dimension or a position, which are often -1 too."""
    holder = code.node.parent
    if isinstance(holder, ast.keyword):
        return holder.arg in ("padding_value", "value", "fill_value", "label_pad_token_id", "constant_values")
    if isinstance(holder, ast.Call):
        return code.at(holder).name in (
            "full",
            "full_like",
            "masked_fill",
            "masked_fill_",
            "where",
            "fill_",
            "get",
        )
    return isinstance(holder, (ast.Assign, ast.List, ast.IfExp, ast.Dict)) or code.statement.node is holder


def _alias(write: Code | None) -> Code | None:
    """For `labels[...] = -100`: the `labels = ids` before it."""
    targets = getattr(write.statement.node, "targets", ()) if write else ()
    base = write.at(targets[0].value) if write and targets and isinstance(targets[0], ast.Subscript) else None
    if base is None:
        return None
    key = key_of(base.node)
    given = (
        [value for value in columns.stores(key) if value.shares_function(base)] if key else flow.sources(base)
    )
    return next(
        (
            v
            for v in given
            if isinstance(v.node, (ast.Name, ast.Attribute, ast.Subscript)) and v.shares_function(base)
        ),
        None,
    )


def _grown(size: Size | None, wanted: object, why: str, alone: bool = True) -> Verdict | None:
    found = decider(size, alone=alone) if size else None
    if size and found is None and (built := users_code_at(size.event.place)):
        built = deciding.config_of(built) or built
        return Verdict(
            built, f"{why} This line builds the model with that size.".strip(), f"Make it at least {wanted}."
        )
    if found is None:
        return None
    is_counted = (
        not isinstance(found.code.node, ast.Constant) and size is not None and wanted == size.value + 1
    )
    diff = (
        edits.replace(found.code, "{} + 1" if is_counted else wanted)
        if found.is_spelled and found.size is size
        else None
    )
    return Verdict(
        found.code, f"{why} This line decides the size.".strip(), f"Make it at least {wanted}.", diff
    )


def _of_position(failure: Failure, bad: BadIndex, made: Event, size: Size | None) -> Verdict | None:
    """Indices that count up along a row are positions, and the row is too long for their table."""
    indices = bad.lookup.indices
    # A model that skips padding counts on from the padding's id.
    is_counted = made.op in ("arange", "cumsum") or (
        made.place.module is not None and not made.place.is_users
    )
    counts_up = indices.dim() > 0 and indices.shape[-1] > 1 and bool((indices.diff(dim=-1) == 1).all())
    if bad.lookup.unit == "classes" or not (counts_up or is_counted) or made.place.column:
        return None
    length = indices.shape[-1] if indices.dim() else 0
    why = f"These are the positions of a row of {length}."
    inputs = (layout(failure.watcher, tensor, failure.event) for tensor in failure.model_inputs)
    given = next((s for found in inputs if found for s in found.sizes[1:] if s.value == length), None)
    found = decider(given) if given else None
    fits = bad.lookup.size - (bad.value + 1 - length)
    limits = flow.backward_slices(project().settings("max_length"), ast.Attribute)
    limit = next((part for part in limits if part.name in _POSITION_COUNTS), None)
    if limit and fits < length <= bad.lookup.size:  # a larger table would only let longer rows in
        why += f" They start at {bad.lookup.size - fits}, and this line lets rows be as long as the table."
        diff = edits.replace(limit, f"{{}} - {bad.lookup.size - fits}")
        return Verdict(limit, why, f"Keep them within {fits}.", diff)
    table = deciding.option(bad.lookup.size, *_POSITION_COUNTS, alone=True)
    if table and (length <= bad.lookup.size or not (found and (found.is_spelled or found.in_data))):
        why += f" They start at {bad.value + 1 - length}, and this line gives them {bad.lookup.size} rows."
        return Verdict(table, why, f"Make it at least {bad.value + 1}.", edits.replace(table, bad.value + 1))
    if found and found.is_spelled:
        return Verdict(
            found.code,
            f"{why} This line decides that length.",
            f"Keep it within {fits}.",
            edits.replace(found.code, fits),
        )
    if found and found.in_data and (call := deciding.tokenizing(found.code)):
        diff = edits.set_keywords(call, truncation=True, max_length=fits)
        return Verdict(call, f"{why} This line does not cut it.", f"Truncate to {fits} tokens.", diff)
    return _grown(size, bad.value + 1, why)


def _of_added_token(failure: Failure, bad: BadIndex, size: Size | None) -> Verdict | None:
    watcher = failure.watcher
    event = next((event for event, ids in watcher.added_tokens if bad.value in ids), None)
    if event is None or bad.lookup.unit not in ("embedding rows", "classes"):
        return None
    wanted = max(ids.stop for _, ids in watcher.added_tokens)
    found = decider(size) if size else None
    if size and found and found.is_spelled and size.event.clock > event.clock:
        return _grown(
            size, wanted, "That id is a token which was added to the tokenizer, and the table is made later."
        )
    code = users_code_at(event.place)
    fix = "Call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
    # The call must follow both the new token and the model, in the function that has the model.
    models = (
        [users_code_at(size.event.place.from_frame(f)) for f in size.event.place.lines if f.role == USER]
        if size
        else []
    )
    model = next((model for model in reversed(models) if edits.target_of(model)), None)
    later = code if code and model and code.shares_function(model) and code.line > model.line else model
    diff = edits.add_after(later, f"{edits.target_of(model)}.resize_token_embeddings({wanted})")
    return Verdict(
        code or event.place, "That id is a token which this line added to the tokenizer.", fix, diff
    )


def _of_void_pixel(failure: Failure, bad: BadIndex) -> Verdict | None:
    labels, loss = bad.lookup.indices, _loss(failure)
    if bad.value != _VOID_PIXEL or loss is None or len(labels.unique()) < 3:
        return None
    why = "The other labels are classes, so that one marks what this loss should pass over."
    return Verdict(
        loss, why, f"Pass ignore_index={bad.value}.", edits.set_keyword(loss, "ignore_index", bad.value)
    )


def _of_table(failure: Failure, bad: BadIndex, made: Event, size: Size | None) -> Verdict | None:
    """The table is too small, unless the indices show themselves to be numbered wrongly."""
    lookup = bad.lookup
    if size is None or size.event.op != PARAMETER or bad.value == _VOID_PIXEL:
        return None
    if lookup.unit == "classes":
        has_zero = failure.watcher.targets.has_class_zero or bool((lookup.indices == 0).any())
        if bad.value == lookup.size and not (has_zero or _rows_have_zero(failure, made)):
            return None
    elif made.op in ("add", "mul") or (made.place.module and made.place.is_users):
        return None  # the model computed them
    tokenizer = failure.watcher.tokenizer
    is_vocabulary = tokenizer is not None and bad.value < len(tokenizer[0]) and lookup.unit != "classes"
    verdict = _grown(
        size, len(tokenizer[0]) if tokenizer and is_vocabulary else bad.value + 1, "", alone=False
    )
    call = verdict.at.call() if verdict and isinstance(verdict.at, Code) else None
    if verdict and call and verdict.diff is None and lookup.unit == "classes":
        return verdict._replace(diff=edits.set_keyword(call, "num_labels", bad.value + 1))
    return verdict


def _rows_have_zero(failure: Failure, made: Event) -> bool:
    """Whether a label 0 is among the first rows of the data set, since a small batch may lack one by chance."""
    held = [value for frame in failure.frames for value in list(frame.f_locals.values())]
    key = made.place.column.key if made.place.column else None
    keys = columns.LABEL_KEYS if key in columns.LABEL_KEYS else (key,)
    for loader in (value for value in held if issubclass(type(value), DataLoader) and key is not None):
        with suppress(Exception):  # the data set is the user's code
            rows = (entries(loader.dataset[at]) for at in range(min(len(loader.dataset), _ROWS_READ)))
            return any(
                bool((torch.as_tensor(row[name]) == 0).any()) for row in rows for name in keys if name in row
            )
    return False


def _counting_from_one(code: Code | None) -> tuple[Code, str | None] | None:
    """The line that numbers the classes from 1, and the diff by which it starts at 0."""
    for part in flow.backward_slice(code, ast.BinOp, ast.Call, ast.Dict):
        node = part.node
        start = part.argument("start", 1) if part.name == "enumerate" else None
        if start and start.text == "1":
            return start, edits.replace(start, 0)
        is_a_bound = isinstance(part.node.parent, (ast.Slice, ast.Call)) and not (
            code and part.statement.holds(code)
        )
        if (
            isinstance(node, ast.BinOp)
            and isinstance(node.op, ast.Add)
            and part.at(node.right).text == "1"
            and not is_a_bound
        ):
            return part, edits.replace(part, part.at(node.left).text)
        numbers = (
            [getattr(value, "value", None) for value in node.values] if isinstance(node, ast.Dict) else []
        )
        if numbers[1:] and all(type(number) is int for number in numbers) and min(numbers) == 1:  # type: ignore[type-var]
            return part, edits.replace(part, "{name: number - 1 for name, number in {}.items()}")
    return None


def _of_value(failure: Failure, bad: BadIndex, made: Event) -> Verdict:
    lookup = bad.lookup
    code = deciding.users_code(made.place)
    if made.op == "first use" and not made.place.column:
        return Verdict(
            made.place,
            "It is first seen here, having been made out of the doctor's sight.",
            "Keep it in range.",
        )
    value = columns.row_value(code) or code if not made.place.column else code
    if bad.value < 0:
        fix = "Replace this marker before the lookup (clamp it, then mask the result), or name it as ignore_index."
        return Verdict(value or made.place, "It was made here.", fix)
    if lookup.unit == "classes" and bad.value == lookup.size and lookup.ignored is not None:
        fix = f"Number the labels from 0, or give the model {bad.value + 1} outputs."
        if counting := _counting_from_one(value):
            return Verdict(counting[0], "No label was 0, and this line counts them from 1.", fix, counting[1])
        given = edits.value_of(value)
        is_simple = given is not None and isinstance(
            given.node, (ast.Name, ast.Subscript, ast.Attribute, ast.Call)
        )
        return Verdict(
            value or made.place,
            "No label was 0, and they are made here.",
            fix,
            edits.replace(given, columns.for_each_row(given, "{} - 1")) if given and is_simple else None,
        )
    fix = f"Keep these indices below {lookup.size}, or give the table at least {bad.value + 1} entries."
    return Verdict(value or made.place, "It was made here.", fix)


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
