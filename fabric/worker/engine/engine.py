"""One LLM server, or any HTTP service, as a worker sees it."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from fabric.errors import EngineError
from fabric.fleet import Continuation, ResumeSupport, Role, find_model
from fabric.jobs import AttemptResult, Head, ModelIdentity, Request, UpstreamError
from fabric.protocol import routes, sse
from fabric.protocol.apis import api_for
from fabric.protocol.body import MAX_ITEMS, has_many_items, with_model
from fabric.protocol.json import dumps, loads_object
from fabric.protocol.params import RequestParams
from fabric.protocol.translation import Translation, Untranslatable
from fabric.worker.engine import faults
from fabric.worker.engine.call import EngineCall, LocalSink, Sink
from fabric.worker.engine.chat_stream import ChatStreamReader, HoldPolicy
from fabric.worker.engine.client import EngineClient
from fabric.worker.engine.discovery import Description
from fabric.worker.engine.exchange import EngineLimits
from fabric.worker.engine.liveness import Liveness
from fabric.worker.engine.output import OutputBuffer
from fabric.worker.engine.pages import NO_SUCH_ROUTE
from fabric.worker.engine.pairing import Pairing
from fabric.worker.engine.providers import SERVICE
from fabric.worker.engine.readers import BodyReader, RawReader
from fabric.worker.engine.renaming import RenamingSink
from fabric.worker.engine.translating import TranslatingSink, UnaryTranslatingSink
from fabric.worker.engine.typed_stream import TypedStreamReader, TypedWriter
from fabric.worker.engine.unary import PrefillReader, UnaryReader
from fabric.worker.resume.probe import ContinuationMode, ModelProbes
from fabric.worker.resume.progress import ChatProgress
from fabric.worker.resume.queries import ModelQueries, QueryFailed
from fabric.worker.resume.resumer import NOT_RESUMABLE, Resumer
from fabric.worker.resume.token_ids import TokenIdLog

_DESCRIPTION_MAX_AGE = 0.25  # seconds, so that the jobs which one failover brings share one description
_OTHER_WEIGHTS = AttemptResult(
    "interrupted",
    "The answer broke off, and no engine with the same weights could take it. "
    "If they are the same, give their workers the same --weights",
)


class Engine:
    """A bad URL or header raises InvalidRequest. Nothing connects until it is needed.

    `weights` overrides what the engine tells, by its name for a model, or under "" for all its models.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] = {},
        health_path: str | None = None,
        continuation: ContinuationMode = "auto",
        weights: Mapping[str, str] = {},
        first_token_timeout: float = 300,
        token_timeout: float = 120,
        max_output: int = 256 << 20,
    ) -> None:
        limits = EngineLimits(first_token_timeout, token_timeout, max_output)
        self._client = EngineClient(url, headers, health_path, limits)
        self._discovery = self._client.discovery
        self.liveness = Liveness(self._client)
        self.address = self._client.address.url
        """The URL without credentials, for logs."""
        self.name = self._client.address.name
        self._mode: ContinuationMode = continuation
        self._weights = weights
        self._paired = False
        self._probes: dict[str, tuple[object, ModelProbes]] = {}
        self._missing_routes: dict[str, int] = {}  # each with `Discovery.restarts` when it was found missing
        self._resuming = asyncio.Lock()

    async def describe(self) -> Description:
        """Raises EngineError if the engine is down, is loading, or refuses our headers."""
        description = await self._discovery.describe()
        if description.provider.checks_model_name:
            for model in [name for name in self._probes if not find_model(name, description.models)]:
                del self._probes[model]
        return description

    async def check(self) -> bool:
        """One health check, with its own timeout."""
        return await self.liveness.check() is None

    async def pairing(self, role: Role, overrides: Mapping[str, str]) -> Pairing:
        """What to advertise for this role. Raises InvalidRequest naming what is missing, or EngineError."""
        if role == "mixed":
            return Pairing()
        found = await (await self.describe()).provider.pairing(self._client.pages, role, overrides)
        self._paired = True
        self._probes.clear()
        return replace(found, peer=found.peer | {"continuation": self._mode})

    def identity(self, model: str) -> ModelIdentity:
        """Where the engine tells nothing of a model, its own name for it is all there is to go by."""
        description = self._discovery.description
        told = description.model(model).weights or find_model(model, description.models) or model
        return ModelIdentity(self._weights.get(model) or self._weights.get("") or told, told)

    def continuation(self, model: str) -> dict[str, Continuation]:
        """By route, whether the model continues partial text, as far as is known."""
        return {route: self._probes_of(model).known(route) for route in routes.WITH_CHOICES}

    def resumes(self, model: str) -> dict[str, ResumeSupport]:
        """What else it can resume, as far as is known."""
        return self._probes_of(model).resumes()

    def needs_probe(self, model: str) -> bool:
        return not self._probes_of(model).settled

    async def probe(self, model: str) -> None:
        """Settles what `continuation` and `resumes` give as unknown. This loads the model."""
        if self.needs_probe(model):
            await self._probes_of(model).settle()

    async def run(self, call: EngineCall, sink: Sink) -> AttemptResult:
        """One attempt. Cancelling it closes the connection, which stops the engine."""
        request, name = call.request, self._request_name(call.engine_model)
        body = self._client.provider.request_body(request.route, with_model(request, name, call.name))
        if body is not request.body:
            call = replace(call, request=replace(request, body=body))
        if (
            request.model
            and request.route in routes.JSON_REPLIES
            and not (call.prefills or find_model(request.model, [name]))
        ):
            sink = RenamingSink(sink, request.model)
        try:
            resumes = call.request.streamed and call.delivered.size
            result = await (self._resume if resumes else self._start)(call, sink)
        except QueryFailed as failure:
            result = failure.result
        # A plain service may mean anything by a status, and so may a route that the operator declared.
        if (
            result.upstream_error
            and request.route in routes.STANDARD
            and self._client.provider is not SERVICE
        ):
            return faults.blame_engine(result)
        return result

    def close(self) -> None:
        self._client.pool.close()

    def _probes_of(self, model: str) -> ModelProbes:
        """What was probed holds only until the engine restarts or the model is replaced."""
        description = self._discovery.description
        weights = description.model(model).weights
        version = description.provider, weights, self._discovery.restarts
        if model not in self._probes or self._probes[model][0] != version:
            probes = self._new_probes(model, self._mode, identified=bool(weights), paired=self._paired)
            self._probes[model] = version, probes
        return self._probes[model][1]

    def _new_probes(
        self, model: str, mode: ContinuationMode, *, identified: bool, paired: bool
    ) -> ModelProbes:
        queries = ModelQueries(self._client, self._request_name(model))
        return ModelProbes(queries, mode, identified=identified, paired=paired)

    def _request_name(self, model: str) -> str:
        return self._discovery.description.model(model).request_name or model

    async def _start(self, call: EngineCall, sink: Sink) -> AttemptResult:
        request = call.request
        if self._discovery.stale:
            with contextlib.suppress(EngineError):  # the call itself will show what is wrong
                await self._discovery.describe(_DESCRIPTION_MAX_AGE)
        if request.streamed:
            sink.model = self.identity(call.engine_model)
        translation = None if self._client.provider is SERVICE else api_for(request.route).translation
        if translation and (
            self._missing_routes.get(request.route) == self._discovery.restarts
            or (self._client.provider.schema_needs_chat and _asks_for_json(request.body, translation))
        ):
            return await self._translate(call, sink, translation)
        result = await self._send(call, sink)
        if translation and _lacks_route(result) and await self._confirm_missing(call):
            result = await self._translate(call, sink, translation)
            if result.kind == "done":  # only a success shows that the 404 was about the route
                self._missing_routes[request.route] = self._discovery.restarts
        return result

    async def _send(self, call: EngineCall, sink: Sink) -> AttemptResult:
        request, route = call.request, call.request.route
        output = OutputBuffer(sink, streamed=request.streamed and not call.prefills)
        progress, hold, ids, asks_usage, asks_ids = None, HoldPolicy(call.hold), None, None, None
        if request.streamed and route in routes.WITH_CHOICES:
            params, probes = RequestParams.read(route, request.body), self._probes_for(call)
            progress = ChatProgress(params, request.body)
            if call.hold:
                await probes.prefix_style(route)
                hold = HoldPolicy(call.hold, route, probes)
            provider = self._client.provider
            asks_usage = None if provider.sends_timings else self._client.usage_request(params)
            if params.continuable and not params.echo and probes.known("token_ids") == "yes":
                ids, asks_ids = TokenIdLog(hide=not params.wants_token_ids), provider.token_id_fields

        def choose_reader(head: Head) -> BodyReader:
            output.head, events = head, sse.is_stream(head.content_type)
            if call.prefills:
                return PrefillReader(output)
            if events and route in routes.WITH_CHOICES:
                so_far = progress or ChatProgress(RequestParams.read(route, request.body), request.body)
                return ChatStreamReader(
                    output, so_far, hold=hold, token_ids=ids, hides_usage=bool(asks_usage)
                )
            if events and (translation := api_for(route).translation):
                parsed = {} if has_many_items(request.body) else loads_object(request.body)
                writer = TypedWriter(output, translation, parsed, call.hold)
                writer.stream.resumable &= bool(parsed)
                return TypedStreamReader(output, writer, stored=route == routes.RESPONSES)
            if request.streamed and (events or route not in routes.JSON_REPLIES):
                return RawReader(output, hold=bool(call.hold))
            return UnaryReader(output, route)

        send = partial(
            self._client.send,
            choose_reader=choose_reader,
            leg=call.leg,
            at_most_once=call.at_most_once,
            has_fallback=call.has_fallback,
        )
        return await self._client.send_asking_usage(send, request, asks_usage, asks_ids or {})

    async def _confirm_missing(self, call: EngineCall) -> bool:
        """A 404 may also be about `previous_response_id`. With no prompt, a real route answers 400."""
        empty = Request(call.request.route, dumps({"model": call.engine_model}), streamed=True)
        ignored = OutputBuffer(LocalSink(), streamed=False)
        return _lacks_route(await self._client.send(empty, lambda _: RawReader(ignored, hold=True)))

    async def _translate(self, call: EngineCall, sink: Sink, translation: Translation) -> AttemptResult:
        """Serves Responses or Messages by the engine's chat route."""
        output = OutputBuffer(sink, streamed=call.request.streamed)
        try:
            if has_many_items(call.request.body):
                raise Untranslatable(f"A request to translate may have {MAX_ITEMS:,} commas and brackets")
            request = loads_object(call.request.body)
            body = self._client.provider.request_body(routes.CHAT, dumps(translation.chat_request(request)))
            chat = replace(call.request, route=routes.CHAT, body=body)
        except Untranslatable as error:
            reason = f"This engine has only the chat API. {error}"
            result = AttemptResult("rejected", reason, UpstreamError(400, "", dumps({"error": reason})))
        else:
            # The `TypedWriter` holds back tool calls, so the chat reader before it must not.
            hold, call = call.hold, replace(call, request=chat, hold=False)
            if chat.streamed:
                writer = TypedWriter(output, translation, request, hold)
                writer.stream.completes_at_limit = self._client.provider.completes_at_limit
                if (result := await self._send(call, TranslatingSink(writer))).kind == "done":
                    return writer.finish_translation()
            else:
                result = await self._send(call, UnaryTranslatingSink(output, translation, request))
        if error_reply := result.upstream_error:
            body = dumps(translation.error(error_reply.status, error_reply.body))
            return replace(
                result, upstream_error=replace(error_reply, content_type="application/json", body=body)
            )
        return result

    async def _resume(self, call: EngineCall, sink: Sink) -> AttemptResult:
        if self._discovery.described:
            try:
                await self._discovery.describe(_DESCRIPTION_MAX_AGE)
            except EngineError as error:
                return AttemptResult("unreachable", str(error))
        route, earlier, own = call.request.route, call.delivered.model, self.identity(call.engine_model)
        if earlier and earlier.weights != own.weights:
            return _OTHER_WEIGHTS
        resumer = Resumer(self._client, self._probes_for(call), call, sink, self._resuming)
        if translation := api_for(route).translation:
            return await resumer.resume_typed(translation)
        if route in routes.WITH_CHOICES:
            return await resumer.resume_chat(
                same_tokenizer=earlier is not None and earlier.tokenizer == own.tokenizer
            )
        return NOT_RESUMABLE

    def _probes_for(self, call: EngineCall) -> ModelProbes:
        if call.leg:  # both legs must build the same prompt, so both go by the decode worker's setting
            mode = call.leg.decode.get("continuation", self._mode)
            return self._new_probes(call.engine_model, mode, identified=False, paired=True)
        return self._probes_of(call.engine_model)


def _asks_for_json(body: bytes, translation: Translation) -> bool:
    if b'format"' not in body or has_many_items(body):
        return False
    try:
        return bool(translation.chat_request(loads_object(body)).get("response_format"))
    except Untranslatable:
        return False


def _lacks_route(result: AttemptResult) -> bool:
    return result.upstream_error is not None and result.upstream_error.status in NO_SUCH_ROUTE
