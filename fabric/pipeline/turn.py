"""One step's turn in one run: its calls, its hooks, its clock, and where its output goes."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from fabric.errors import FabricError, JobTimeout
from fabric.pipeline.context import Context
from fabric.pipeline.errors import StepFailed
from fabric.pipeline.graph import Hook, Node, PartHook
from fabric.pipeline.links import BLACK_LIST, Link, Outlet, merge
from fabric.pipeline.results import Data, Part, text_of
from fabric.pipeline.steps import Call, as_data
from fabric.pipeline.streams import Buffer

Tick = Callable[[], None]

_JOINED = ("text", "reasoning")


class Turn:
    """The parts that a step emits add up to its output, so a stream and a plain run tell the same."""

    def __init__(
        self, node: Node, context: Context, outlet: Outlet, buffer: Buffer | None, tick: Tick, answered: Tick
    ) -> None:
        self._node = node
        self._context = context
        self._outlet = outlet
        self._buffer = buffer
        self._tick = tick
        self._answered = answered
        self._clock = asyncio.timeout(node.timeout)
        self._values: dict[str, list[Any]] = {}
        self._streamed = False
        self._gap = ""

    async def take(self, inputs: Mapping[str, Data], stream: Link | None) -> Data:
        """The step's output, from its predecessors'. Raises StepFailed."""
        try:
            async with self._clock:
                if stream is None:
                    return await self._end(await self._call(merge(inputs)))
                await self._call_for_each(stream, inputs)
                return await self._end({})
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._failure(error) from error  # it awaited something that was cancelled
        except (Exception, SystemExit) as error:  # an exit would stop the loop, which others share
            late = self._clock.expired() and JobTimeout(f"it timed out after {self._node.timeout:g} s")
            raise self._failure(late or error) from late or error

    async def _call_for_each(self, stream: Link, inputs: Mapping[str, Data]) -> None:
        async for gap, text in stream.sentences():
            self._gap = gap
            self._allow(self._node.timeout)
            if rest := await self._call(merge({**inputs, stream.edge.source: {"text": text}})):
                await self._emit(rest)
            self._outlet.end_sentence()
            self._allow(None)
        self._allow(self._node.timeout)

    async def _call(self, inputs: Data) -> Data:
        node = self._node
        if node.before:
            inputs = as_data(await _apply(node.before, inputs), "the `before` hook")
        live = bool(self._buffer or node.each or self._outlet.listeners)
        return await node.step.answer(Call(inputs, self._context, self._emit, live))

    async def _emit(self, data: Data) -> None:
        self._streamed = True
        self._tick()
        if self._node.each:
            if (reshaped := await _apply(self._node.each, data)) is None:
                return
            data = as_data(reshaped, "the `each` hook")
        if self._gap and text_of(data):  # the step saw a bare sentence, and its texts must not run together
            data["text"], self._gap = self._gap + data["text"], ""
        for key, value in data.items():
            if key != BLACK_LIST:
                self._values.setdefault(key, []).append(value)
        # What an `after` hook has yet to see is neither the answer nor fit for other steps.
        await self._pass_on(data, settled=not self._node.after, counts=True)

    async def _end(self, rest: Data) -> Data:
        if not self._streamed:
            self._tick()
        output = rest | {key: _fold(key, values) for key, values in self._values.items()}
        if self._node.after:
            rest = output = as_data(await _apply(self._node.after, output), "the `after` hook")
        whole = bool(self._node.after) or not self._streamed
        if whole or rest:
            await self._pass_on(rest, settled=True, counts=whole)
        if output and self._outlet.listeners and not isinstance(output.get("text"), str):
            raise ValueError(f"its output has no `text` to cut into sentences, only {list(output)}")
        return output

    async def _pass_on(self, data: Data, *, settled: bool, counts: bool) -> None:
        self._outlet.prune(data)
        if settled:
            self._outlet.say(text_of(data))
        final = settled and not self._outlet.links
        if final and counts:
            self._answered()
        if self._buffer:
            async with self._off_the_clock() if self._buffer.full else contextlib.nullcontext():
                await self._buffer.put(Part(self._node.name, dict(data), final))

    @contextlib.asynccontextmanager
    async def _off_the_clock(self) -> AsyncIterator[None]:
        """A slow reader is no fault of the step's."""
        deadline = self._clock.when()
        left = None if deadline is None else deadline - asyncio.get_running_loop().time()
        self._allow(None)
        yield
        self._allow(left)

    def _allow(self, seconds: float | None) -> None:
        self._clock.reschedule(None if seconds is None else asyncio.get_running_loop().time() + seconds)

    def _failure(self, error: BaseException) -> StepFailed:
        name = self._node.name
        if isinstance(error, FabricError):
            return StepFailed(f"Step {name!r} failed: {error}", job_id=error.job_id, step=name)
        return StepFailed(f"Step {name!r} failed: {type(error).__name__}: {error}", step=name)


def _fold(key: str, values: list[Any]) -> Any:
    return "".join(filter(None, values)) if key in _JOINED else values


async def _apply(hook: Hook | PartHook, data: Data) -> object:
    made = hook(data)
    return await made if inspect.isawaitable(made) else made
