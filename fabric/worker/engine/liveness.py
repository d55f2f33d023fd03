"""Whether an engine is doing any work, judged by its open requests and by its health checks."""

import contextlib
from collections.abc import Container
from time import monotonic
from typing import Literal, NamedTuple

from fabric.errors import EngineError
from fabric.worker.engine.client import EngineClient
from fabric.worker.engine.exchange import EngineExchange

SILENT_AFTER = 2.0
"""Seconds without a byte after which an open request counts as silent."""

_DEEP_CHECK_EVERY = 5.0
_SLOWEST_PREFILL = 250  # bytes of request per second, which is about a large model on a CPU


class Symptom(NamedTuple):
    """Why a health check failed. An `unresponsive` engine may be frozen, or only busy with a long prompt."""

    kind: Literal["stopped", "asleep", "unresponsive"]
    reason: str


class Liveness:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._next_deep_check = 0.0
        self._frozen = False
        self._cannot_sleep: int | None = None  # `Discovery.restarts` when it was found to lack a sleep mode

    @property
    def last_work(self) -> float:
        """When it last finished a request, or sent anything on an open one: output, progress or a ping."""
        return max([self._client.last_success, *(exchange.heard for exchange in self._client.exchanges)])

    async def check(self) -> Symptom | None:
        if not await self._client.discovery.check():
            if self._client.pool.unreachable:  # on SIGTERM, vLLM closes its port and leaves its streams open
                return Symptom("stopped", "it cannot be reached")
            return Symptom("unresponsive", "it fails its health check")
        if await self._is_asleep():
            return Symptom("asleep", "it is asleep")
        if await self._is_frozen():
            return Symptom("unresponsive", "it passes its health check but generates nothing")
        return None

    def silent_models(self) -> set[str]:
        return {exchange.model for exchange in self._silent()}

    def abandon_silent(self, symptom: Symptom, movable: Container[str]) -> None:
        """Hangs up on silent requests, so that their jobs are retried.

        An unresponsive engine may yet answer. So it keeps a request that may still be in prefill, and
        any that has nowhere to go: its model is not `movable` to another engine, and it cannot fall back.
        """
        for exchange in self._silent():
            can_move = exchange.model in movable or exchange.can_fall_back
            if symptom.kind != "unresponsive" or (can_move and not self._prefills(exchange)):
                exchange.abandon(f"The engine left its reply unfinished, and {symptom.reason}")

    async def may_be_prefilling(self, sent_before: float) -> bool:
        """Whether a prefill could explain why the engine is unresponsive.

        The size of a prompt gives only a guess. So an engine whose HTTP server still answers gets the
        whole first-token timeout.
        """
        waiting = [e for e in self._client.exchanges if e.sent < sent_before and e.awaits_first_token]
        if not waiting or any(map(self._prefills, waiting)):
            return bool(waiting)
        try:
            return (await self._client.pages.get("/v1/models")).status == 200
        except EngineError:
            return False

    def _silent(self) -> list[EngineExchange]:
        long_ago = monotonic() - SILENT_AFTER
        return [e for e in self._client.exchanges if max(e.sent, e.heard) < long_ago]

    def _prefills(self, exchange: EngineExchange) -> bool:
        return exchange.awaits_first_token and monotonic() < exchange.sent + exchange.size / _SLOWEST_PREFILL

    async def _is_asleep(self) -> bool:
        asleep, restarts = None, self._client.discovery.restarts
        if self._cannot_sleep != restarts:
            with contextlib.suppress(EngineError):  # no answer is not a yes
                asleep = await self._client.provider.is_asleep(self._client.pages)
                self._cannot_sleep = restarts if asleep is None else None
        return bool(asleep)

    async def _is_frozen(self) -> bool:
        """This check makes the engine generate, so it runs only once there is a reason to doubt it."""
        if self._frozen or (monotonic() > self._next_deep_check and self._silent()):
            self._frozen = not await self._client.provider.generates(self._client.pages)
            self._next_deep_check = monotonic() + _DEEP_CHECK_EVERY
        return self._frozen
