"""Carries data along the graph's edges during one run: a step's whole output, or its sentences."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Mapping, Sequence

from fabric.pipeline.graph import Edge
from fabric.pipeline.results import BLACK_LIST, Data, text_of
from fabric.pipeline.sentences import Sentence, SentenceSplitter


class EdgeChannel:
    """One edge in one run. Its source closes it with an output, or with None if the edge is pruned.

    The sentence queue has no backpressure, so that a slow target never holds up generation. It cannot
    grow past the source's text, which the run keeps anyway.
    """

    def __init__(self, edge: Edge) -> None:
        self.edge = edge
        self._output: Data | None = None
        self._sentences: asyncio.Queue[Sentence | None] = asyncio.Queue()
        self._started = asyncio.Event()  # set by the first sentence, or by closing
        self.has_sentences = False

    def send(self, sentence: Sentence) -> None:
        self.has_sentences = True
        self._sentences.put_nowait(sentence)
        self._started.set()

    def close(self, output: Data | None) -> None:
        self._output = output
        self._sentences.put_nowait(None)
        self._started.set()

    async def output(self) -> Data | None:
        """Waits for the source's whole output, on an edge that is not by sentence. None if pruned."""
        await self._started.wait()
        return self._output

    async def wait_for_sentence(self) -> bool:
        """Waits for the first sentence. False if there will be none."""
        await self._started.wait()
        return self.has_sentences

    async def sentences(self) -> AsyncIterator[Sentence]:
        while sentence := await self._sentences.get():
            yield sentence


class FanOut:
    """The channels from one step to its successors. A pruned channel is closed and dropped."""

    def __init__(self, channels: Sequence[EdgeChannel]) -> None:
        self.channels = channels
        self._splitter = SentenceSplitter()

    @property
    def sentence_channels(self) -> list[EdgeChannel]:
        return [channel for channel in self.channels if channel.edge.by_sentence]

    def prune(self, data: Data) -> None:
        """As in OPEA, each pattern is searched for in the names of the step's direct successors."""
        if not (patterns := data.get(BLACK_LIST)):
            return
        if not isinstance(patterns, list | tuple | set):
            raise TypeError(f"{BLACK_LIST} must be a list of patterns, not {type(patterns).__name__}")
        try:
            compiled = [re.compile(pattern) for pattern in patterns]
        except re.error as error:  # ignoring it would let through what a guardrail meant to stop
            raise ValueError(f"{BLACK_LIST} has a bad pattern, {error.pattern!r}: {error}") from None
        self._drop(
            [channel for channel in self.channels if any(p.search(channel.edge.target) for p in compiled)]
        )

    def feed_text(self, text: str) -> None:
        if self.sentence_channels:
            self._send(self._splitter.feed(text))

    def end_sentence(self) -> None:
        self._send(self._splitter.flush())

    def close(self, output: Data) -> None:
        self.end_sentence()
        self._drop([channel for channel in self.sentence_channels if not channel.has_sentences])
        for channel in self.channels:
            channel.close(output)

    def skip(self) -> None:
        """The step does not run, so all its edges are pruned."""
        self._drop(self.channels)

    def _send(self, sentences: Sequence[Sentence]) -> None:
        for sentence in sentences:
            for channel in self.sentence_channels:
                channel.send(sentence)

    def _drop(self, channels: Sequence[EdgeChannel]) -> None:
        for channel in channels:
            channel.close(None)
        self.channels = [channel for channel in self.channels if channel not in channels]


def fallback_sentences(edge: Edge, outputs: dict[str, Data]) -> EdgeChannel:
    """Replaces a sentence stream that was empty or pruned, such as by a guardrail.

    The new channel has the sentences of the other predecessors' `text`, which is removed from `outputs`.
    """
    fan_out = FanOut([channel := EdgeChannel(edge)])
    for step, output in outputs.items():
        fan_out.feed_text(text_of(output) + "\n")
        outputs[step] = {key: value for key, value in output.items() if key != "text"}
    fan_out.close({})
    return channel


def merge(outputs: Mapping[str, Data]) -> Data:
    """One step's input, from its predecessors' outputs. Two may share a key only if the values are equal."""
    merged: Data = {}
    sources: dict[str, str] = {}
    for step, output in outputs.items():
        for key, value in output.items():
            if key == BLACK_LIST:
                continue
            if key in merged and not _same(merged[key], value):
                raise ValueError(
                    f"steps {sources[key]!r} and {step!r} clash: they give different values for the key "
                    f"{key!r}. Rename one with an `after` hook"
                )
            merged[key], sources[key] = value, step
    return merged


def _same(one: object, other: object) -> bool:
    # Arrays and tensors raise when a comparison is used as a bool.
    with contextlib.suppress(ValueError, RuntimeError):
        return one is other or bool(one == other)
    return False
