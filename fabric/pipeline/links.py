"""What travels along the edges during one run: outputs, sentences, or word that nothing will."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Mapping, Sequence

from fabric.pipeline.graph import Edge
from fabric.pipeline.results import Data, text_of
from fabric.pipeline.sentences import Sentence, Sentences

BLACK_LIST = "downstream_black_list"


class Link:
    """One edge in one run.

    Sentences wait here without limit, so that a slow step never holds up generation. They are no
    more than the text that the run keeps as their step's output.
    """

    def __init__(self, edge: Edge) -> None:
        self.edge = edge
        self._output: Data | None = None
        self._sentences: asyncio.Queue[Sentence | None] = asyncio.Queue()
        self._stirred = asyncio.Event()
        self.spoke = False

    def send(self, sentence: Sentence) -> None:
        self.spoke = True
        self._sentences.put_nowait(sentence)
        self._stirred.set()

    def close(self, output: Data | None) -> None:
        self._output = output
        self._sentences.put_nowait(None)
        self._stirred.set()

    async def output(self) -> Data | None:
        """The source's whole output, or None if the edge was pruned."""
        await self._stirred.wait()
        return self._output

    async def speaks(self) -> bool:
        """Waits for the first sentence. False if there will be none."""
        await self._stirred.wait()
        return self.spoke

    async def sentences(self) -> AsyncIterator[Sentence]:
        while sentence := await self._sentences.get():
            yield sentence


class Outlet:
    """The links that leave one step, less those that it has pruned."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self._splitter = Sentences()

    @property
    def listeners(self) -> list[Link]:
        return [link for link in self.links if link.edge.by_sentence]

    def prune(self, data: Data) -> None:
        """As in OPEA, each pattern is searched for in the names of the step's direct successors."""
        if not (patterns := data.get(BLACK_LIST)):
            return
        if not isinstance(patterns, list | tuple | set):
            raise TypeError(f"{BLACK_LIST} must be a list of patterns, not {type(patterns).__name__}")
        try:
            compiled = [re.compile(pattern) for pattern in patterns]
        except re.error as error:  # going on would let through what a guardrail meant to stop
            raise ValueError(f"{BLACK_LIST} has a bad pattern, {error.pattern!r}: {error}") from None
        self._cut([link for link in self.links if any(p.search(link.edge.target) for p in compiled)])

    def say(self, text: str) -> None:
        if self.listeners:
            self._send(self._splitter.feed(text))

    def end_sentence(self) -> None:
        self._send(self._splitter.flush())

    def close(self, output: Data) -> None:
        self.end_sentence()
        self._cut([link for link in self.listeners if not link.spoke])
        for link in self.links:
            link.close(output)

    def skip(self) -> None:
        self._cut(self.links)

    def _send(self, sentences: Sequence[Sentence]) -> None:
        for sentence in sentences:
            for link in self.listeners:
                link.send(sentence)

    def _cut(self, links: Sequence[Link]) -> None:
        for link in links:
            link.close(None)
        self.links = [link for link in self.links if link not in links]


def recite(edge: Edge, outputs: dict[str, Data]) -> Link:
    """Stands in for a stream that gave no sentence, with the texts that it takes out of these outputs."""
    outlet = Outlet([link := Link(edge)])
    for step, output in outputs.items():
        outlet.say(text_of(output) + "\n")
        outputs[step] = {key: value for key, value in output.items() if key != "text"}
    outlet.close({})
    return link


def merge(outputs: Mapping[str, Data]) -> Data:
    """One step's input, from its predecessors' outputs. A value that both passed on is no clash."""
    merged: Data = {}
    givers: dict[str, str] = {}
    for step, output in outputs.items():
        for key, value in output.items():
            if key == BLACK_LIST:
                continue
            if key in merged and not _same(merged[key], value):
                raise ValueError(
                    f"steps {givers[key]!r} and {step!r} clash: they give different values for the key "
                    f"{key!r}. Rename one with an `after` hook"
                )
            merged[key], givers[key] = value, step
    return merged


def _same(one: object, other: object) -> bool:
    with contextlib.suppress(ValueError, RuntimeError):  # arrays and tensors have no one truth value
        return one is other or bool(one == other)
    return False
