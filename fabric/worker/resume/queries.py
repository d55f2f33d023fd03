"""Small requests that the worker makes of a model on its own behalf, to probe it or to build a prompt."""

from typing import NamedTuple

from fabric.jobs import AttemptResult, Head, Needs, Request, Resume
from fabric.protocol import routes, sse
from fabric.protocol.chat import ChatAccumulator
from fabric.protocol.json import Json, as_string, dumps, loads_object
from fabric.protocol.params import LIMITS, MINIMUMS, RequestParams
from fabric.worker.engine.call import LocalSink
from fabric.worker.engine.chat_stream import ChatStreamReader
from fabric.worker.engine.client import EngineClient
from fabric.worker.engine.output import OutputBuffer
from fabric.worker.engine.readers import BodyReader
from fabric.worker.engine.unary import UnaryReader
from fabric.worker.resume import token_ids
from fabric.worker.resume.progress import ChatProgress

_TEMPLATE_FIELDS = ("model", "messages", "tools", "chat_template_kwargs", "reasoning_effort")
_LAST_TOKENS = 8


class QueryFailed(Exception):
    """The engine failed, so the query says nothing of what it can do."""

    def __init__(self, result: AttemptResult) -> None:
        self.result = AttemptResult(result.kind, result.reason)  # its error reply is not the caller's to see


class ReplyStart(NamedTuple):
    """The first few tokens of a reply."""

    text: str
    reasoning: str
    prompt_tokens: int
    prompt_ids: list[int] | None


class _CollectingSink(LocalSink):
    def __init__(self) -> None:
        self.data = b""

    def write(
        self, data: bytes, resume: Resume, tokens: int, needs: Needs = (), token_ids: bytes = b""
    ) -> None:
        self.data += data


class ModelQueries:
    """Each method returns None if the engine refuses the request, and raises QueryFailed if it fails."""

    def __init__(self, client: EngineClient, model: str) -> None:
        self._client, self.model = client, model
        self.provider = client.provider

    async def sample(self, route: str, request: Json) -> ReplyStart | None:
        if not (reply := await self._post(route, request, streamed=True)):
            return None
        body, result = reply
        answer = ChatAccumulator()
        for payload in sse.payloads(body):
            answer.add(payload)
        return ReplyStart(answer.text, answer.reasoning, result.input_tokens, token_ids.prompt_ids(body))

    async def prompt_ids(self, route: str, request: Json) -> list[int] | None:
        """The request's prompt, exactly as the engine renders it.

        /tokenize would miss whatever only the chat route does to a request. The prefill is not wasted,
        since the continuation then finds it in the prefix cache.
        """
        if self.provider.token_id_fields is None:
            return None
        request = {name: value for name, value in request.items() if name not in (*LIMITS, *MINIMUMS)}
        sample = await self.sample(route, {**request, **self.provider.token_id_fields, "max_tokens": 1})
        return sample.prompt_ids if sample else None

    async def tokenize(self, text: str) -> list[int] | None:
        return await self._tokens({"model": self.model, "prompt": text, "add_special_tokens": False})

    async def detokenize(self, ids: list[int]) -> str | None:
        request = {"model": self.model, "tokens": ids, "skip_special_tokens": False}
        document = await self._document("/detokenize", request)
        return as_string(document.get("prompt") or document.get("text")) if document else None

    async def end_of_prompt(self, request: Json, ids: list[int] | None = None) -> str:
        """The last words of a chat request's rendered prompt, or nothing if the engine does not tell."""
        ids = ids or await self._tokens({name: request[name] for name in _TEMPLATE_FIELDS if name in request})
        return (ids and await self.detokenize(ids[-_LAST_TOKENS:])) or ""

    async def _tokens(self, request: Json) -> list[int] | None:
        ids = (await self._document(routes.TOKENIZE, request)).get("tokens")
        return ids if isinstance(ids, list) and all(type(token) is int for token in ids) else None

    async def _document(self, route: str, request: Json) -> Json:
        reply = await self._post(route, request, streamed=False)
        return loads_object(reply[0]) if reply else {}

    async def _post(self, route: str, request: Json, *, streamed: bool) -> tuple[bytes, AttemptResult] | None:
        body, output = dumps(request), OutputBuffer(collector := _CollectingSink(), streamed=False)

        def choose_reader(head: Head) -> BodyReader:
            output.head = head
            if streamed and sse.is_stream(head.content_type):
                return ChatStreamReader(output, ChatProgress(RequestParams(route == routes.CHAT), body))
            return UnaryReader(output, route)

        result = await self._client.send(Request(route, body, self.model, streamed=True), choose_reader)
        if result.kind not in ("done", "rejected"):
            raise QueryFailed(result)
        return (collector.data, result) if result.kind == "done" else None
