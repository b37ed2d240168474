"""A second backward pass through a graph that the first one freed."""

from __future__ import annotations

from typing import Any

from ..evidence import internals
from ..evidence.graph import Backward, Graph, walk
from ..places import Place
from ..report import Report, blame
from .failure import Failure
from .holders import holders


def explain(failure: Failure) -> Report | None:
    graph = failure.watcher.graph
    if len(graph.backwards) < 2:
        return None
    current = graph.backwards[-1]
    nodes = list(walk(internals.backward_roots(failure.frames)))
    stale = [
        (node, earlier)
        for node in nodes
        if (earlier := graph.freed_by(node)) and earlier is not current and internals.saved_names(node)
    ]
    node, earlier = max(
        stale, key=lambda pair: internals.node_number(pair[0]), default=(None, graph.backwards[-2])
    )
    # The same backward line having run since the node was made marks a later step, not a second loss.
    since = internals.node_number(node) if node else earlier.first_later_node - 1
    rounds = [b for b in graph.backwards if b is not current and b.place.same_lines(current.place)]
    previous_step = next((b for b in reversed(rounds) if b.first_later_node > since), None)
    edge = _edge_into_old_graph(nodes, previous_step, [node for node, _ in stale]) if previous_step else None
    if edge:
        made_again = any(
            other is not edge[1]
            and graph.place_of(other) is graph.place_of(edge[1])
            and internals.node_number(other) >= earlier.first_later_node
            for other in nodes
        )
        if made_again or graph.last_update > earlier.clock or _within_one_call(graph, *edge):
            return _carried(failure, edge[0], edge[1], earlier, made_again)
    cause = (
        f"This backward pass freed what {node.name() if node else 'the graph'} had saved, and a later"
        " backward pass goes through the same part of the graph."
    )
    fix = (
        "Add the losses and call backward once, or detach() what this loss should not train. If both passes"
        " must cross the shared part, give this one retain_graph=True."
    )
    related = [(node and graph.place_of(node), "the shared part"), (failure.place, "the later backward pass")]
    return blame("graph-freed", earlier.place, cause, fix, related)


def _within_one_call(graph: Graph, consumer: Any, producer: Any) -> bool:
    """Whether both nodes were made under one call of a model, which has then run in both steps."""
    used, made = graph.place_of(consumer), graph.place_of(producer)
    return bool(used and made and used.module and used.outside_models().same_lines(made.outside_models()))


def _edge_into_old_graph(nodes: list, step: Backward, stale: list) -> tuple[Any, Any] | None:
    """The first node of this step that takes a result of an earlier one which leads to a freed node."""
    spoiled = set(stale)
    edges = []
    for node in sorted(nodes, key=internals.node_number):
        for earlier, _ in node.next_functions:
            if earlier in spoiled or (not stale and earlier and internals.node_number(earlier) >= 0):
                if internals.node_number(node) < step.first_later_node:
                    spoiled.add(node)
                elif internals.node_number(earlier) < step.first_later_node:
                    edges.append((node, earlier))
    return edges[0] if edges else None


def _carried(failure: Failure, consumer: Any, producer: Any, earlier: Backward, made_again: bool) -> Report:
    graph = failure.watcher.graph
    made, used = graph.place_of(producer), graph.place_of(consumer)
    name, place = _carrier(failure, producer)
    place = place or graph.handed_on.get(internals.node_number(producer))
    if place is None:
        if made_again:
            place = used if graph.freed_by(producer) else made
        else:
            place = (
                made
                if made is None or _within_one_call(graph, consumer, producer)
                else _seen_from(made, failure.place)
            )
    cause = (
        f"{f'`{name}`' if name else 'A tensor'} comes from {producer.name()} before the previous backward pass"
        " and is used again after it, still attached to the graph that this pass freed."
    )
    fix = (
        "Call detach() on it when it is kept for the next step. If it should be trained, compute it anew in"
        " every step."
    )
    related = [(made, "made here"), (earlier.place, "freed here"), (used, "used again here")]
    return blame("graph-freed", place or used, cause, fix, related)


def _carrier(failure: Failure, producer: Any) -> tuple[str | None, Place | None]:
    graph = failure.watcher.graph
    made = graph.place_of(producer)
    all_holders = [holder for holder in holders(failure) if holder.tensors]
    exact = [h for h in all_holders if any(tensor.grad_fn is producer for tensor in h.tensors)]
    # An attribute has often been overwritten by now, with this step's result of the same line.
    alike = [
        holder
        for holder in all_holders
        if holder.is_attribute
        and any(t.grad_fn and graph.place_of(t.grad_fn) is made for t in holder.tensors)
    ]
    for holder in exact or alike:
        place = holder.stored_at()
        if place:
            return holder.name, place
    return None, None


def _seen_from(place: Place, other: Place) -> Place:
    """For what was made once, ahead of the loop: its line in a function that the loop also runs in."""
    codes = {id(frame.code) for frame in other.lines}
    frame = next((frame for frame in place.lines if id(frame.code) in codes), None)
    return place.from_frame(frame) if frame else place
