"""Runs one step in one run: calls it, applies its hooks and timeout, and forwards its output."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from fabric.errors import FabricError, JobTimeout
from fabric.pipeline.channels import EdgeChannel, FanOut, merge
from fabric.pipeline.context import RunContext
from fabric.pipeline.errors import StepFailed
from fabric.pipeline.graph import Hook, Node, PartHook
from fabric.pipeline.results import BLACK_LIST, Data, Part, text_of
from fabric.pipeline.steps import StepCall, as_data
from fabric.pipeline.streams import PartBuffer

OnOutput = Callable[[], None]
"""Tells the metrics of one part of the output, for TTFT and inter-token time."""

_JOINED = ("text", "reasoning")


class StepRunner:
    """The step's output is folded from the parts that it emits, so `stream` and `run` always agree."""

    def __init__(
        self,
        node: Node,
        context: RunContext,
        fan_out: FanOut,
        buffer: PartBuffer | None,
        on_output: OnOutput,
        on_answer: OnOutput,
    ) -> None:
        self._node = node
        self._context = context
        self._fan_out = fan_out
        self._buffer = buffer
        self._on_output = on_output
        self._on_answer = on_answer
        self._timeout = asyncio.timeout(node.timeout)
        self._values: dict[str, list[Any]] = {}
        self._streamed = False
        self._gap = ""

    async def run(self, inputs: Mapping[str, Data], stream: EdgeChannel | None) -> Data:
        """The step's output, from its predecessors'. Raises StepFailed."""
        try:
            async with self._timeout:
                if stream is None:
                    return await self._end(await self._call(merge(inputs)))
                await self._call_for_each(stream, inputs)
                return await self._end({})
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._failure(error) from error  # the step itself awaited a cancelled task
        except (Exception, SystemExit) as error:  # sys.exit() would stop the shared event loop
            late = self._timeout.expired() and JobTimeout(f"it timed out after {self._node.timeout:g} s")
            raise self._failure(late or error) from late or error

    async def _call_for_each(self, stream: EdgeChannel, inputs: Mapping[str, Data]) -> None:
        async for gap, text in stream.sentences():
            self._gap = gap
            self._set_timeout(self._node.timeout)
            if rest := await self._call(merge({**inputs, stream.edge.source: {"text": text}})):
                await self._emit(rest)
            self._fan_out.end_sentence()
            self._set_timeout(None)
        self._set_timeout(self._node.timeout)

    async def _call(self, inputs: Data) -> Data:
        node = self._node
        if node.before:
            inputs = as_data(await _apply(node.before, inputs), "the `before` hook")
        live = bool(self._buffer or node.each or self._fan_out.sentence_channels)
        return await node.step.answer(StepCall(inputs, self._context, self._emit, live))

    async def _emit(self, data: Data) -> None:
        self._streamed = True
        self._on_output()
        if self._node.each:
            if (reshaped := await _apply(self._node.each, data)) is None:
                return
            data = as_data(reshaped, "the `each` hook")
        if self._gap and text_of(data):  # restores the white space that was stripped from the sentence
            data["text"], self._gap = self._gap + data["text"], ""
        for key, value in data.items():
            if key != BLACK_LIST:
                self._values.setdefault(key, []).append(value)
        # An `after` hook may still change the output, so until then no part goes to the answer or onward.
        await self._forward(data, settled=not self._node.after, measured=True)

    async def _end(self, rest: Data) -> Data:
        if not self._streamed:
            self._on_output()
        output = rest | {key: _fold(key, values) for key, values in self._values.items()}
        if self._node.after:
            rest = output = as_data(await _apply(self._node.after, output), "the `after` hook")
        whole = bool(self._node.after) or not self._streamed
        if whole or rest:
            await self._forward(rest, settled=True, measured=whole)
        if output and self._fan_out.sentence_channels and not isinstance(output.get("text"), str):
            raise ValueError(f"its output has no `text` to cut into sentences, only {list(output)}")
        return output

    async def _forward(self, data: Data, *, settled: bool, measured: bool) -> None:
        """Sends a part to the reader and, if no hook will change it (`settled`), to successors by sentence.

        A part that is `measured` counts in the run's TTFT and inter-token metrics, if it is final.
        """
        self._fan_out.prune(data)
        if settled:
            self._fan_out.feed_text(text_of(data))
        final = settled and not self._fan_out.channels
        if final and measured:
            self._on_answer()
        if self._buffer:
            async with self._timeout_paused() if self._buffer.full else contextlib.nullcontext():
                await self._buffer.put(Part(self._node.name, dict(data), final))

    @contextlib.asynccontextmanager
    async def _timeout_paused(self) -> AsyncIterator[None]:
        """Backpressure from a slow reader does not count toward the step's timeout."""
        deadline = self._timeout.when()
        left = None if deadline is None else deadline - asyncio.get_running_loop().time()
        self._set_timeout(None)
        yield
        self._set_timeout(left)

    def _set_timeout(self, seconds: float | None) -> None:
        self._timeout.reschedule(None if seconds is None else asyncio.get_running_loop().time() + seconds)

    def _failure(self, error: BaseException) -> StepFailed:
        name = self._node.name
        if isinstance(error, FabricError):
            return StepFailed(f"Step {name!r} failed: {error}", job_id=error.job_id, step=name)
        return StepFailed(f"Step {name!r} failed: {type(error).__name__}: {error}", step=name)


def _fold(key: str, values: list[Any]) -> Any:
    return "".join(filter(None, values)) if key in _JOINED else values


async def _apply(hook: Hook | PartHook, data: Data) -> object:
    result = hook(data)
    return await result if inspect.isawaitable(result) else result
