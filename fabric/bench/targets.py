"""The system under test: the fabric through its SDK, or any OpenAI-style URL."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Protocol

import aiohttp
from yarl import URL

from fabric.errors import EngineError, InvalidRequest
from fabric.protocol import sse
from fabric.protocol.chat import ChatAccumulator
from fabric.protocol.json import loads
from fabric.sdk.asynchronous import AsyncClient
from fabric.sdk.bodies import Prompt

_CHAT = "/chat/completions"


class Target(Protocol):
    async def ask(self, prompt: Prompt, max_tokens: int, on_output: Callable[[str], None]) -> int | None:
        """Streams one answer, and passes on the text of each chunk that holds output.

        Returns the engine's count of output tokens, if it gave one. Raises FabricError unless the
        answer is whole.
        """


class FabricTarget:
    def __init__(self, client: AsyncClient, model: str | None, extra_body: Mapping[str, Any] = {}) -> None:
        self._client, self._model, self._extra_body = client, model, extra_body

    async def ask(self, prompt: Prompt, max_tokens: int, on_output: Callable[[str], None]) -> int | None:
        body = {"max_tokens": max_tokens, **self._extra_body}
        async with self._client.stream(prompt, model=self._model, extra_body=body) as chunks:
            async for chunk in chunks:
                if chunk.text or chunk.reasoning or chunk.tool_calls:
                    on_output(chunk.text)
            return (await chunks.result()).usage.output_tokens


class UrlTarget:
    def __init__(self, session: aiohttp.ClientSession, base: str, body: Mapping[str, Any]) -> None:
        self._session, self._url, self._body = session, base + _CHAT, body

    async def ask(self, prompt: Prompt, max_tokens: int, on_output: Callable[[str], None]) -> int | None:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body = {"messages": messages, "max_tokens": max_tokens, **self._body}
        answer, splitter = ChatAccumulator(), sse.Splitter()
        async with _checked(self._session.post(self._url, json=body)) as response:
            async for data in response.content.iter_any():
                for event in splitter.feed(data):
                    delta = answer.add(sse.payload(event))
                    if delta and (delta.text or delta.reasoning or delta.tool_calls):
                        on_output(delta.text)
        if answer.finish_reason in (None, "abort", "error"):
            raise EngineError("The answer ended with no finish reason")
        return answer.usage.completion_tokens if answer.usage else None


@contextlib.asynccontextmanager
async def fabric_target(
    redis: str | None, model: str | None = None, *, extra_body: Mapping[str, Any] = {}
) -> AsyncIterator[Target]:
    async with AsyncClient(redis, name="fabric-bench") as client:
        yield FabricTarget(client, model, extra_body)


@contextlib.asynccontextmanager
async def url_target(
    url: str, model: str | None = None, *, api_key: str | None = None, extra_body: Mapping[str, Any] = {}
) -> AsyncIterator[Target]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        # A limit would queue requests here, and charge the wait to the server. Servers close idle
        # connections after 5 s, and one that is reused just then would count as their failure.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=None),
    ) as session:
        base = _base(url)
        model = model or await _only_model(session, base)
        body = {"model": model, "stream": True, "stream_options": {"include_usage": True}, **extra_body}
        yield UrlTarget(session, base, body)


def _base(url: str) -> str:
    """What OpenAI's clients call the base URL. Not every server has it at /v1."""
    with contextlib.suppress(ValueError):
        if (parsed := URL(url)).scheme in ("http", "https") and parsed.host:
            url = url.rstrip("/")
            return url.removesuffix(_CHAT) if url.endswith(_CHAT) else url.removesuffix("/v1") + "/v1"
    raise InvalidRequest("The URL must be like http://127.0.0.1:8000 or https://HOST/v1")


async def _only_model(session: aiohttp.ClientSession, base: str) -> str:
    async with _checked(session.get(f"{base}/models")) as response:
        listing = await response.read()
    try:
        names = [str(model["id"]) for model in loads(listing)["data"]]
    except (LookupError, TypeError, ValueError):
        names = []
    if len(names) != 1:
        raise InvalidRequest(f"Choose a model with --model. The server lists: {', '.join(names) or 'none'}")
    return names[0]


@contextlib.asynccontextmanager
async def _checked(
    request: contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse],
) -> AsyncIterator[aiohttp.ClientResponse]:
    """A successful response. Any other, and any failure on the way, is an EngineError."""
    try:
        async with request as response:
            if response.status != 200:
                detail = (await response.read())[:200].decode(errors="replace").strip()
                raise EngineError(f"HTTP {response.status}: {detail}", status=response.status)
            yield response
    except aiohttp.ClientConnectorError as error:
        raise EngineError(f"Cannot connect to {error.host}:{error.port}. Is the server running?") from None
    except aiohttp.ClientError as error:  # its text may hold the URL, and so a password
        raise EngineError(f"The connection broke ({type(error).__name__})") from None
    except ValueError as error:
        raise InvalidRequest(f"Cannot send the request: {error}") from None
