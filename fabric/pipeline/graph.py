"""A pipeline's shape. It is never changed in place, so a run keeps the graph that it began with."""

import graphlib
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from fabric.errors import InvalidRequest
from fabric.pipeline.results import Data
from fabric.pipeline.steps import Step

Hook = Callable[[Data], Data | Awaitable[Data]]
PartHook = Callable[[Data], Data | Awaitable[Data | None] | None]

# Mermaid finds HTML, Markdown and even "direction TB" in a quoted label, so punctuation goes as entities.
# Only a lone separator between two words is safe as it is.
_MARKUP = re.compile(r"(?!(?<=[^\W_])(?<!direction)[ _/-][^\W_])[\W_]")


class Node(NamedTuple):
    name: str
    step: Step
    timeout: float | None
    before: Hook | None
    each: PartHook | None
    after: Hook | None


class Edge(NamedTuple):
    source: str
    target: str
    by_sentence: bool


class Graph(NamedTuple):
    nodes: Mapping[str, Node] = {}
    edges: tuple[Edge, ...] = ()

    def with_node(self, node: Node) -> "Graph":
        if node.name in self.nodes:
            raise InvalidRequest(f"Duplicate step name {node.name!r}: give each step a name of its own.")
        return self._replace(nodes={**self.nodes, node.name: node})

    def with_edge(self, edge: Edge) -> "Graph":
        for name in edge.source, edge.target:
            if not isinstance(name, str) or name not in self.nodes:
                known = ", ".join(map(repr, self.nodes)) or "none"
                raise InvalidRequest(f"Unknown step {name!r}: add it first. Steps so far: {known}.")
        for other in self.edges:
            if other.target != edge.target:
                continue
            if other.source == edge.source:
                raise InvalidRequest(f"Step {edge.source!r} already flows to {edge.target!r}.")
            if other.by_sentence and edge.by_sentence:
                raise InvalidRequest(
                    f"Step {edge.target!r} already takes sentences from {other.source!r}, "
                    "and a step can follow only one stream."
                )
        edges = (*self.edges, edge)
        order = graphlib.TopologicalSorter[str]()
        for source, target, _ in edges:
            order.add(target, source)
        try:
            order.prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1]))
            raise InvalidRequest(f"That would make a cycle: {cycle}.") from None
        return self._replace(edges=edges)

    def mermaid(self) -> str:
        ids = {name: f"s{number}" for number, name in enumerate(self.nodes)}
        lines = [f'{ids[name]}["{_label(name)}"]' for name in self.nodes]
        lines += [
            f"{ids[source]} {'-. sentences .->' if by_sentence else '-->'} {ids[target]}"
            for source, target, by_sentence in self.edges
        ]
        return "\n    ".join(["flowchart LR", *lines])


def _label(name: str) -> str:
    return _MARKUP.sub(lambda markup: f"#{ord(markup[0])};", name)
