"""One run of a pipeline: a task for each step, which waits for its predecessors."""

import asyncio
import contextlib
from collections.abc import Mapping

from fabric import tracing
from fabric.errors import InvalidRequest, JobTimeout
from fabric.pipeline.channels import EdgeChannel, FanOut, fallback_sentences
from fabric.pipeline.context import RunContext
from fabric.pipeline.graph import Graph, Node
from fabric.pipeline.results import Data, Outputs
from fabric.pipeline.runner import OnOutput, StepRunner
from fabric.pipeline.streams import PartBuffer


class PipelineRun:
    """Each run has its own channels and outputs, so that runs of one pipeline share no state."""

    def __init__(
        self, pipeline: str, graph: Graph, inputs: Mapping[str, object], context: RunContext
    ) -> None:
        if not graph.nodes:
            raise InvalidRequest("The pipeline has no steps: add one first.")
        if not isinstance(inputs, Mapping):
            raise InvalidRequest(f"A pipeline's inputs must be a dict, not {type(inputs).__name__}.")
        self._pipeline = pipeline
        self._nodes = graph.nodes
        self._channels = [EdgeChannel(edge) for edge in graph.edges]
        self._inputs = dict(inputs)
        self._context = context
        self._outputs: dict[str, Data] = {}
        self._final: set[str] = set()
        self._tracer = tracing.tracer()

    async def execute(self, buffer: PartBuffer | None = None) -> Outputs:
        from fabric.pipeline.metrics import RUNS

        span = self._tracer.pipeline(self._pipeline) if self._tracer else contextlib.nullcontext()
        with span, RUNS.measure(self._pipeline) as on_answer:
            async with self._context:
                await self._all_steps(buffer, on_answer)
        outputs = Outputs((name, self._outputs[name]) for name in self._nodes if name in self._outputs)
        outputs.final = {name: output for name, output in outputs.items() if name in self._final}
        outputs.usage = self._context.usage
        return outputs

    async def _all_steps(self, buffer: PartBuffer | None, on_answer: OnOutput) -> None:
        seconds = self._context.timeout
        try:
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as steps:
                for node in self._nodes.values():
                    steps.create_task(self._step(node, buffer, on_answer))
            return
        except ExceptionGroup as failures:
            error = failures.exceptions[0]
        except TimeoutError:
            left = ", ".join(repr(name) for name in self._nodes if name not in self._outputs)
            error = JobTimeout(f"The pipeline timed out after {seconds:g} s, with no output from {left}.")
        raise error  # outside the handler, so that the traceback shows its cause and not the group

    async def _step(self, node: Node, buffer: PartBuffer | None, on_answer: OnOutput) -> None:
        from fabric.pipeline.metrics import STEPS

        fan_out = FanOut([channel for channel in self._channels if channel.edge.source == node.name])
        incoming = [channel for channel in self._channels if channel.edge.target == node.name]
        stream = next((channel for channel in incoming if channel.edge.by_sentence), None)
        inputs = {} if incoming else {"": self._inputs}
        for channel in incoming:
            if channel is not stream and (output := await channel.output()) is not None:
                inputs[channel.edge.source] = output
        if stream and not await stream.wait_for_sentence():
            stream = fallback_sentences(stream.edge, inputs)
        if not (stream.has_sentences if stream else inputs):
            fan_out.skip()
            return
        span = self._tracer.step(node.name) if self._tracer else contextlib.nullcontext()
        with span, STEPS.measure(self._pipeline, node.name) as on_output:
            runner = StepRunner(node, self._context, fan_out, buffer, on_output, on_answer)
            output = self._outputs[node.name] = await runner.run(inputs, stream)
        fan_out.close(output)
        if not fan_out.channels:
            self._final.add(node.name)
