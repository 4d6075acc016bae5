"""OASST message trees, as one message a row or one nested tree a row."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from snugtune.data.reading.container import Container, Fields
from snugtune.data.reading.limits import MAX_TREE_DEPTH, BadRow
from snugtune.data.reading.messages import role_of
from snugtune.data.reading.names import first_of
from snugtune.data.reading.shapes import Shape
from snugtune.data.reading.tally import Tally
from snugtune.data.records import Record

_PATHS = "every path from a first prompt to a last assistant reply"


@dataclass(slots=True, eq=False)
class _Node:
    container: Container
    line: int
    role: str
    text: str
    is_withdrawn: bool
    replies: list["_Node"] = field(default_factory=list)

    def point(self, tally: Tally) -> Tally:
        tally.container, tally.line = self.container, self.line
        return tally


class NestedTrees(Shape):
    description = f"nested message trees: {_PATHS}"

    def records(self, rows: Iterable[Fields], tally: Tally) -> Iterator[Record]:
        for row in rows:
            try:
                prompt = first_of(row, "prompt")
                root = _nested(prompt if isinstance(prompt, dict) else row, tally)
                group = tally.text(first_of(row, "message_tree_id", "message_id")) or tally.place
            except BadRow as reason:
                tally.broken(reason)
            else:
                yield from _paths(root, group, tally)


class FlatTrees(Shape):
    """A reply may come anywhere in the file, so the messages' texts are all held at once."""

    description = f"message trees, one message a row: {_PATHS}"

    def records(self, rows: Iterable[Fields], tally: Tally) -> Iterator[Record]:
        nodes: dict[str, _Node] = {}
        children: dict[str, list[_Node]] = defaultdict(list)
        roots: list[tuple[_Node, str]] = []
        for row in rows:
            try:
                identity = _identity(first_of(row, "message_id", "id"), tally)
                if not identity or identity in nodes:
                    raise BadRow(f"its message id {identity!r} is empty, or was used before")
                parent = _identity(first_of(row, "parent_id"), tally)
                group = tally.text(first_of(row, "message_tree_id")) or identity
                nodes[identity] = node = _node(row, tally)
            except BadRow as reason:
                tally.broken(reason)
                continue
            if parent:
                children[parent].append(node)
            else:
                roots.append((node, group))
        for identity, node in nodes.items():
            node.replies = children.pop(identity, [])
        orphans = [node for replies in children.values() for node in _subtrees(replies)]
        for node in orphans:
            node.point(tally).count("tree-orphans")
        reached = {*orphans, *_subtrees([root for root, _ in roots])}
        for node in nodes.values():
            if node not in reached:
                node.point(tally).broken(BadRow("its parents form a cycle, and never reach a first prompt"))
        for root, group in roots:
            yield from _paths(root, group, tally)


def _identity(value: Any, tally: Tally) -> str:
    # pandas turns whole-number ids into floats in a column that has gaps.
    text = tally.text(value).strip().removesuffix(".0")
    return "" if text.lower() in ("none", "null", "nan") else text


def _node(message: Fields, tally: Tally) -> _Node:
    deleted, review = (str(first_of(message, key)).lower() for key in ("deleted", "review_result"))
    is_withdrawn = deleted in ("true", "1") or review in ("false", "0")
    role, text = role_of(first_of(message, "role")), tally.text(first_of(message, "text", "content"))
    if role == "call":
        raise BadRow("a message is a tool call, which trees cannot hold")
    if not text.strip() and not is_withdrawn:
        raise BadRow("a message has no text")
    return _Node(tally.container, tally.line, role, text, is_withdrawn)


def _nested(message: Any, tally: Tally) -> _Node:
    if not isinstance(message, dict) or not isinstance(replies := first_of(message, "replies") or [], list):
        raise BadRow("its replies are not a list of messages")
    node = _node(message, tally)
    node.replies = [_nested(reply, tally) for reply in replies]
    return node


def _subtrees(tops: list[_Node]) -> list[_Node]:
    """These nodes and all below them, each after its parent."""
    nodes = list(tops)
    for node in nodes:
        nodes += node.replies
    return nodes


def _paths(root: _Node, group: str, tally: Tally) -> Iterator[Record]:
    answered: set[_Node] = set()
    for node in reversed(_subtrees([root])):
        if not node.is_withdrawn and (node.role == "assistant" or not answered.isdisjoint(node.replies)):
            answered.add(node)
    path: list[_Node] = []
    waiting = [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        if node.is_withdrawn or depth >= MAX_TREE_DEPTH:
            for lost in _subtrees([node]):
                if node.is_withdrawn:
                    lost.point(tally).count("tree-deleted")
                else:
                    lost.point(tally).broken(
                        BadRow(f"it is past the limit of {MAX_TREE_DEPTH} turns in a tree")
                    )
            continue
        path[depth:] = [node]
        waiting += [(reply, depth + 1) for reply in reversed(node.replies)]
        if node not in answered:
            node.point(tally).count("tree-unanswered")
        elif answered.isdisjoint(node.replies):
            messages = tuple({"role": turn.role, "content": turn.text} for turn in path)
            yield Record(node.container.name, node.line, messages, group=group)
