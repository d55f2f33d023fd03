"""One run of a pipeline: a task for each step, which waits for its predecessors."""

import asyncio
import contextlib
from collections.abc import Mapping

from fabric import tracing
from fabric.errors import InvalidRequest, JobTimeout
from fabric.pipeline.context import Context
from fabric.pipeline.graph import Graph, Node
from fabric.pipeline.links import Link, Outlet, recite
from fabric.pipeline.results import Data, Outputs
from fabric.pipeline.streams import Buffer
from fabric.pipeline.turn import Tick, Turn


class Run:
    """`execute` spans the whole run, and `_step` each step that runs."""

    def __init__(self, pipeline: str, graph: Graph, inputs: Mapping[str, object], context: Context) -> None:
        if not graph.nodes:
            raise InvalidRequest("The pipeline has no steps: add one first.")
        if not isinstance(inputs, Mapping):
            raise InvalidRequest(f"A pipeline's inputs must be a dict, not {type(inputs).__name__}.")
        self._pipeline = pipeline
        self._nodes = graph.nodes
        self._links = [Link(edge) for edge in graph.edges]
        self._inputs = dict(inputs)
        self._context = context
        self._outputs: dict[str, Data] = {}
        self._final: set[str] = set()
        self._tracer = tracing.tracer()

    async def execute(self, buffer: Buffer | None = None) -> Outputs:
        from fabric.pipeline.metrics import RUNS

        span = self._tracer.pipeline(self._pipeline) if self._tracer else contextlib.nullcontext()
        with span, RUNS.measure(self._pipeline) as answered:
            async with self._context:
                await self._all_steps(buffer, answered)
        outputs = Outputs((name, self._outputs[name]) for name in self._nodes if name in self._outputs)
        outputs.final = {name: output for name, output in outputs.items() if name in self._final}
        outputs.usage = self._context.usage
        return outputs

    async def _all_steps(self, buffer: Buffer | None, answered: Tick) -> None:
        seconds = self._context.timeout
        try:
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as steps:
                for node in self._nodes.values():
                    steps.create_task(self._step(node, buffer, answered))
            return
        except ExceptionGroup as failures:
            error = failures.exceptions[0]
        except TimeoutError:
            left = ", ".join(repr(name) for name in self._nodes if name not in self._outputs)
            error = JobTimeout(f"The pipeline timed out after {seconds:g} s, with no output from {left}.")
        raise error  # outside the handler, so that the traceback shows its cause and not the group

    async def _step(self, node: Node, buffer: Buffer | None, answered: Tick) -> None:
        from fabric.pipeline.metrics import STEPS

        outlet = Outlet([link for link in self._links if link.edge.source == node.name])
        inlets = [link for link in self._links if link.edge.target == node.name]
        stream = next((link for link in inlets if link.edge.by_sentence), None)
        inputs = {} if inlets else {"": self._inputs}
        for link in inlets:
            if link is not stream and (output := await link.output()) is not None:
                inputs[link.edge.source] = output
        if stream and not await stream.speaks():
            stream = recite(stream.edge, inputs)
        if not (stream.spoke if stream else inputs):
            outlet.skip()
            return
        span = self._tracer.step(node.name) if self._tracer else contextlib.nullcontext()
        with span, STEPS.measure(self._pipeline, node.name) as tick:
            turn = Turn(node, self._context, outlet, buffer, tick, answered)
            output = self._outputs[node.name] = await turn.take(inputs, stream)
        outlet.close(output)
        if not outlet.links:
            self._final.add(node.name)
