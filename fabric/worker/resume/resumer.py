"""Resumes one job: reads what was delivered, and tries each way of getting the rest until one works."""

import asyncio
import copy
import functools
from collections.abc import AsyncIterator, Iterator

import msgspec
from msgspec.structs import replace

from fabric.jobs import AttemptResult, Delivered, Head
from fabric.protocol import routes, sse
from fabric.protocol.chat import parse_chunk
from fabric.protocol.json import dumps, loads_object
from fabric.protocol.params import RequestParams, json_schema
from fabric.protocol.translation import Translation, Untranslatable
from fabric.worker.engine import faults
from fabric.worker.engine.call import EngineCall, Sink
from fabric.worker.engine.chat_stream import ChatStreamReader, HoldPolicy, finish_answer
from fabric.worker.engine.client import EngineClient
from fabric.worker.engine.output import OutputBuffer
from fabric.worker.engine.readers import BodyReader
from fabric.worker.engine.translating import TranslatingSink
from fabric.worker.engine.typed_stream import TypedWriter, parse_event
from fabric.worker.engine.unary import PrefillReader
from fabric.worker.resume.continuation import ContinuationRequest, Continuations
from fabric.worker.resume.json_check import JsonScanner, is_valid
from fabric.worker.resume.probe import ModelProbes
from fabric.worker.resume.progress import ChatProgress, text_offsets
from fabric.worker.resume.stitch import PartialAnswer, ReplayTracks, Stitcher
from fabric.worker.resume.token_ids import TokenIdLog, stored_ids

NOT_RESUMABLE = AttemptResult(
    "interrupted", "The answer broke off, and what was delivered can be neither continued nor replayed here"
)
_INVALID_JSON = AttemptResult(
    "interrupted", "The answer broke off, and its JSON could not be completed under its schema"
)
_JSON_TRIES = 3
_EVENTS_PER_TURN = 256


class Resumer:
    """Every answer is resumed as a chat or a completion. For another API, the sink translates it back."""

    def __init__(
        self, client: EngineClient, probes: ModelProbes, call: EngineCall, sink: Sink, cpu: asyncio.Lock
    ) -> None:
        """`cpu` is shared by the worker's jobs, so that a crowd of them cannot all parse in one loop turn."""
        self._client, self._probes, self._call, self._sink, self._cpu = client, probes, call, sink, cpu
        self._request = call.request
        self._delivered = call.delivered
        """The chat events that the reader has had: none, if it reads Responses or Messages."""
        self._output = OutputBuffer(sink, streamed=False)
        self._restored: ChatProgress | None = None

    async def resume_chat(self, *, same_tokenizer: bool) -> AttemptResult:
        """Raises QueryFailed."""
        progress = await self._restore()
        if progress.resume == "finished":
            return self._finish(progress)
        first_offset = text_offsets(progress.first_chunk().get("choices", [{}])[0])[:1]
        partial = PartialAnswer(
            reasoning=str(progress.reasoning),
            text=(text := str(progress.text)),
            tokens=progress.tokens,
            token_ids=stored_ids(self._delivered) if same_tokenizer else None,
            identity=progress.identity(),
            reasoning_fields=progress.reasoning_fields,
            text_offset=first_offset[0] + len(text) if first_offset else None,
        )
        result = await self._continue(partial, progress) if progress.continuable else NOT_RESUMABLE
        if not (self._may_try_another(result) and progress.repeatable):
            return _as_interruption(result)
        tracks = ReplayTracks()
        async for _, payload in self._events(self._delivered):
            tracks.add(loads_object(payload))
        return await self._replay(Stitcher(partial, tracks.repeats(), progress.ended))

    async def resume_typed(self, translation: Translation) -> AttemptResult:
        """For a Responses or a Messages stream. Raises QueryFailed."""
        delivered, request = self._delivered, loads_object(self._request.body)
        output = OutputBuffer(self._sink, streamed=True, since_checkpoint=len(delivered.tail))
        writer = TypedWriter(output, translation, request, self._call.hold)
        async for checkpointed, payload in self._events(delivered):
            writer.restore(parse_event(b"", payload), checkpointed=checkpointed)
        writer.tokens += delivered.checkpoints[-1].tokens if delivered.checkpoints else 0
        if writer.stream.ended:
            return writer.finish()
        try:
            body = self._client.provider.request_body(routes.CHAT, dumps(translation.chat_request(request)))
        except Untranslatable as error:
            return AttemptResult("interrupted", f"The answer broke off, and cannot be resumed: {error}")
        if not writer.stream.resumable:
            return NOT_RESUMABLE

        writer.stream.completes_at_limit = self._client.provider.completes_at_limit
        self._request, self._delivered = replace(self._request, route=routes.CHAT, body=body), Delivered()
        self._sink = TranslatingSink(writer)
        partial = PartialAnswer(
            reasoning=writer.stream.reasoning, text=writer.stream.text, tokens=writer.tokens
        )
        progress = await self._restore()
        progress.open, progress.tokens = {0}, partial.tokens
        result = await self._continue(partial, progress) if writer.needs() else NOT_RESUMABLE
        if self._may_try_another(result) and progress.repeatable:
            tracks = ReplayTracks()
            tracks.add({"choices": [{"delta": {"reasoning": partial.reasoning, "content": partial.text}}]})
            result = await self._replay(Stitcher(partial, tracks.repeats(), set()))
        return writer.finish_translation() if result.kind == "done" else _as_interruption(result)

    async def _continue(self, partial: PartialAnswer, progress: ChatProgress) -> AttemptResult:
        request, result = loads_object(self._request.body), NOT_RESUMABLE
        continuations = Continuations(request, progress.params, partial, self._probes)
        if continuations.at_limit:
            return self._finish(progress)
        async for continuation in continuations:
            if continuation.checks_json and not self._call.prefills:
                result = await self._complete_json(continuation, json_schema(request), progress.params)
            else:
                result = await self._send_continuation(continuation)
            if result is _INVALID_JSON or not self._may_try_another(result):
                break
        return result

    async def _complete_json(
        self, continuation: ContinuationRequest, schema: object, params: RequestParams
    ) -> AttemptResult:
        """The engine writes the rest with no grammar. The reader gets it only if the whole is valid."""
        for _ in range(1 if params.repeatable else _JSON_TRIES):
            json = JsonScanner(continuation.partial.text)
            result = await self._send_continuation(continuation, json)
            if result.kind != "done":
                return result
            at_limit = bool(params.limit and result.output_tokens >= params.limit)
            if await is_valid(json.text, schema, cut_short=at_limit and not json.complete):
                self._output.withheld = False
                self._output.close()
                return result
        return _INVALID_JSON

    async def _send_continuation(
        self, continuation: ContinuationRequest, json: JsonScanner | None = None
    ) -> AttemptResult:
        progress, partial, ids = await self._restore(), continuation.partial, None
        progress.tokens = partial.tokens
        if continuation.prompt_ids:
            hide = not progress.params.wants_token_ids
            ids = TokenIdLog(hide=hide, earlier=partial.token_ids or (), sent_prompt=continuation.prompt_ids)
        body, stitcher = dumps(continuation.request), continuation.stitcher(json)
        return await self._send(
            body, progress, stitcher, ids, withheld=json is not None, already_output=self._call.delivered.size
        )

    async def _replay(self, stitcher: Stitcher) -> AttemptResult:
        return _as_interruption(await self._send(self._request.body, await self._restore(), stitcher))

    async def _send(
        self,
        body: bytes,
        progress: ChatProgress,
        stitcher: Stitcher,
        ids: TokenIdLog | None = None,
        *,
        withheld: bool = False,
        already_output: int = 0,
    ) -> AttemptResult:
        call = self._call
        self._output = output = OutputBuffer(
            self._sink, streamed=not call.prefills, since_checkpoint=len(self._delivered.tail)
        )
        output.withheld = withheld
        hold = (
            HoldPolicy(call.hold, self._request.route, self._probes)
            if self._delivered.size
            else HoldPolicy(False)
        )

        asks_usage = self._client.usage_request(progress.params)

        def choose_reader(head: Head) -> BodyReader:
            output.head = head
            if call.prefills:
                return PrefillReader(output)
            if not sse.is_stream(head.content_type):
                raise faults.failure("The engine did not stream the rest of the answer")
            return ChatStreamReader(
                output, progress, hold=hold, stitcher=stitcher, token_ids=ids, hides_usage=bool(asks_usage)
            )

        send = functools.partial(
            self._client.send, choose_reader=choose_reader, leg=call.leg, already_output=already_output
        )
        return await self._client.send_asking_usage(send, replace(self._request, body=body), asks_usage)

    def _finish(self, progress: ChatProgress) -> AttemptResult:
        """All of the answer was delivered, and only its closing events were not."""
        output = OutputBuffer(self._sink, streamed=not self._call.prefills)
        if self._call.prefills:
            output.close()
            return AttemptResult("done")
        return finish_answer(output, progress)

    def _may_try_another(self, result: AttemptResult) -> bool:
        """Whether the engine refused or ignored this way. Half a pair cannot change course alone."""
        if result is NOT_RESUMABLE:
            return True
        return (result.kind == "interrupted" or _is_refusal(result)) and not (
            self._output.written or self._call.leg
        )

    async def _restore(self) -> ChatProgress:
        """The progress as of the delivered output. Each try needs its own, since it adds what it holds."""
        self._restored = self._restored or await self._read_progress()
        return copy.deepcopy(self._restored)

    async def _read_progress(self) -> ChatProgress:
        request, checkpoints = self._request, self._delivered.checkpoints
        progress = ChatProgress(RequestParams.read(request.route, request.body), request.body)
        in_checkpoints = bool(checkpoints)

        def leave_checkpoints() -> None:
            progress.checkpoint()
            progress.tokens = checkpoints[-1].tokens
            progress.assess()

        async for checkpointed, payload in self._events(self._delivered):
            if in_checkpoints and not checkpointed:
                in_checkpoints = False
                leave_checkpoints()
            _follow(progress, payload)
        if in_checkpoints:
            leave_checkpoints()
        return progress

    async def _events(self, delivered: Delivered) -> AsyncIterator[tuple[bool, bytes]]:
        """Each delivered event, as whether it is from a checkpoint and its payload. Lets other tasks run."""
        async with self._cpu:
            for count, event in enumerate(_payloads(delivered)):
                if count % _EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
                yield event


def _payloads(delivered: Delivered) -> Iterator[tuple[bool, bytes]]:
    compact = "".join(checkpoint.events for checkpoint in delivered.checkpoints).encode()
    for checkpointed, events in ((True, compact), (False, delivered.tail)):
        for payload in sse.payloads(events):
            yield checkpointed, payload


def _follow(progress: ChatProgress, payload: bytes) -> None:
    if payload.strip() == sse.DONE:
        progress.close()
        return
    try:
        progress.add(parse_chunk(payload), payload)
    except msgspec.ValidationError:
        progress.add_unreadable()
    except ValueError:  # a keep-alive with words in it
        pass


def _is_refusal(result: AttemptResult) -> bool:
    return result.kind == "rejected" and result.upstream_error is not None


def _as_interruption(result: AttemptResult) -> AttemptResult:
    """The request that the engine refused was the worker's own, so that is not the caller's error.

    The engine's own message is left out, since it may quote the prompt and this reason is logged.
    """
    if _is_refusal(result):
        return AttemptResult(
            "interrupted", f"The answer broke off, and could not be resumed. {result.reason}"
        )
    return result
