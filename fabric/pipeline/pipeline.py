"""How a pipeline is built and run."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from fabric.errors import InvalidRequest
from fabric.pipeline.context import RunContext
from fabric.pipeline.graph import Edge, Graph, Hook, Node, PartHook
from fabric.pipeline.results import Data, Outputs
from fabric.pipeline.run import PipelineRun
from fabric.pipeline.steps import Function, Step
from fabric.pipeline.streams import AsyncParts, Parts
from fabric.sdk import default
from fabric.sdk.asynchronous import AsyncClient
from fabric.sdk.blocking import Client


class Pipeline:
    """A graph of steps, each from dict to dict. Any number of threads and tasks may run it at once."""

    def __init__(self, name: str = "pipeline") -> None:
        """`name` labels its metrics."""
        self.name = _checked(name)
        self._graph = Graph()

    def add(
        self,
        name: str,
        step: Step | Callable[[Data], Any],
        *,
        timeout: float | None = None,
        before: Hook | None = None,
        each: PartHook | None = None,
        after: Hook | None = None,
    ) -> Self:
        """Adds a step. With no predecessor it gets the run's inputs, and else their outputs, merged.

        Args:
            step: A `Model`, a `Service`, a `Url`, or a function or generator, sync or async.
            timeout: Seconds for the step, or for each sentence if it takes sentences.
            before: Reshapes its input.
            each: Reshapes each part that it streams. None drops the part.
            after: Reshapes its whole output, which later steps and the answer then wait for.
        """
        _checked(name)
        if not isinstance(step, Step):
            if not callable(step) or (isinstance(step, type) and issubclass(step, Step)):
                raise InvalidRequest(
                    f"Step {name!r} must be a function, Model(...), Service(...) or Url(...), "
                    f"not a {type(step).__name__}."
                )
            step = Function(step)
        if not (timeout is None or (isinstance(timeout, int | float) and 0 < timeout < math.inf)):
            raise InvalidRequest(f"The timeout of step {name!r} must be more than 0 seconds.")
        if not all(hook is None or callable(hook) for hook in (before, each, after)):
            raise InvalidRequest(f"The hooks of step {name!r} must be functions.")
        self._graph = self._graph.with_node(Node(name, step, timeout, before, each, after))
        return self

    def flow_to(self, source: str, target: str, *, by_sentence: bool = False) -> Self:
        """Gives one step's output to another.

        With `by_sentence`, the target is called with `{"text": sentence}` for each sentence of the
        source's text, in order, while the source goes on.
        """
        self._graph = self._graph.with_edge(Edge(source, target, by_sentence))
        return self

    def run(self, inputs: Mapping[str, Any], *, client: Client | None = None, **keywords: Any) -> Outputs:
        """The output of each step that ran. Raises StepFailed. Interrupting the call cancels the run.

        Args:
            client: By default the one behind `fabric.generate`.
            keywords: `timeout` is for the whole run. Other job options, such as `priority`, go to all its
                jobs. The rest, such as `max_tokens`, go to its model steps.
        """
        portal = _blocking(client).portal
        return portal.call(self._prepare(inputs, portal.client, keywords).execute)

    def stream(self, inputs: Mapping[str, Any], *, client: Client | None = None, **keywords: Any) -> Parts:
        """Every step's output as it appears. Leaving early cancels the run. Arguments are as for `run`."""
        client = _blocking(client)
        return Parts(self._prepare(inputs, client.portal.client, keywords).execute, client)

    async def arun(
        self, inputs: Mapping[str, Any], *, client: AsyncClient | None = None, **keywords: Any
    ) -> Outputs:
        """As `run`. With no client, a run that needs one makes its own and closes it."""
        return await self._prepare(inputs, client, keywords).execute()

    def astream(
        self, inputs: Mapping[str, Any], *, client: AsyncClient | None = None, **keywords: Any
    ) -> AsyncParts:
        """As `stream`, for `async for`. The run starts when it is first read."""
        return AsyncParts(self._prepare(inputs, client, keywords).execute)

    def mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return self._graph.mermaid()

    def _prepare(self, inputs: Mapping[str, Any], client: AsyncClient | None, keywords: Data) -> PipelineRun:
        if not isinstance(client, AsyncClient | None):
            raise InvalidRequest(f"arun and astream take an AsyncClient, not a {type(client).__name__}.")
        return PipelineRun(self.name, self._graph, inputs, RunContext(client, keywords))


def _blocking(client: Client | None) -> Client:
    if not isinstance(client, Client | None):
        raise InvalidRequest(f"run and stream take a Client, not a {type(client).__name__}.")
    return client or default.client


def _checked(name: str) -> str:
    # A lone surrogate in a label would break every scrape of the process's metrics.
    if not (isinstance(name, str) and name and name.encode(errors="replace").decode() == name):
        raise InvalidRequest(f"A name must be valid text, and not empty: {name!r:.60}")
    return name
