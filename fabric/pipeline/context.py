"""What the steps of one run share."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fabric.errors import InvalidRequest
from fabric.jobs import JobOptions
from fabric.sdk import bodies
from fabric.sdk.asynchronous import AsyncClient
from fabric.sdk.results import Usage

if TYPE_CHECKING:
    from aiohttp import ClientSession

CONNECT_SECONDS = 30
SILENCE_SECONDS = 300


class RunContext(contextlib.AsyncExitStack):
    """Connections are made when a step first needs them, and closed with the run."""

    def __init__(self, client: AsyncClient | None, keywords: Mapping[str, Any]) -> None:
        super().__init__()
        checked, _ = bodies.split(keywords, {})
        if checked.idempotency_key:
            raise InvalidRequest("A pipeline's run is many jobs, so it cannot have an idempotency key.")
        self._client = client
        self.timeout = checked.timeout
        self.params = _without_none(keywords)
        """Generation parameters, for model steps."""
        self.params["extra_body"] = _without_none(keywords.get("extra_body") or {})
        self.options = {
            name: self.params.pop(name) for name in JobOptions.__struct_fields__ if name in self.params
        }
        """Job options, for every job of the run."""
        self.options.pop("timeout", None)
        self.usage = Usage(0, 0, 0)

    @cached_property
    def client(self) -> AsyncClient:
        return self._client or self.push_async_exit(AsyncClient())

    @cached_property
    def http(self) -> "ClientSession":
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
        return self.push_async_exit(aiohttp.ClientSession(timeout=timeout))

    def add_usage(self, more: Usage) -> None:
        self.usage = Usage(
            self.usage.input_tokens + more.input_tokens,
            self.usage.output_tokens + more.output_tokens,
            self.usage.cached_tokens + more.cached_tokens,
        )


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drops None. Some clients send null for each unset field, which must not override a step's setting."""
    return {name: value for name, value in values.items() if value is not None}
