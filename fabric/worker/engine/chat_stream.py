"""Reads a streamed chat or completions reply. This is the path of almost every token."""

from collections.abc import Mapping
from time import monotonic
from typing import Protocol

import msgspec

from fabric.fleet import Continuation, ResumeSupport
from fabric.jobs import AttemptResult, Needs
from fabric.protocol import sse
from fabric.protocol.body import edit
from fabric.protocol.chat import ChatChunk, parse_chunk
from fabric.protocol.json import dumps, loads
from fabric.protocol.template import EventTemplate
from fabric.worker.engine import faults
from fabric.worker.engine.output import OutputBuffer
from fabric.worker.engine.providers import ABORT_REASONS
from fabric.worker.engine.readers import EventReader
from fabric.worker.resume.progress import ChatProgress
from fabric.worker.resume.stitch import Stitcher, diverged, ignored
from fabric.worker.resume.token_ids import TokenIdLog

_PREFILL_PROGRESS = b'"prompt_progress"'  # llama.cpp's, which a caller asks for with `return_progress`
_NO_FINISH = AttemptResult("failed", "The engine's stream ended with no finish reason")


class KnownAbilities(Protocol):
    def known(self, probe: str) -> Continuation: ...

    def resumes(self) -> Mapping[str, ResumeSupport]: ...


class HoldPolicy:
    """From which chunk on the job option `hold` keeps output back, until the answer ends."""

    def __init__(self, hold: bool | None, route: str = "", abilities: KnownAbilities | None = None) -> None:
        self.tool_calls = hold is not False
        """No engine can continue from inside a tool call, so a call is delivered whole or not at all."""
        self.unresumable = hold is True
        self._plain = self.unresumable and abilities is not None and abilities.known(route) == "yes"
        self._resumes = abilities.resumes() if self.unresumable and abilities else {}

    def surely_resumable(self, plain: bool, needs: Needs) -> bool:
        return (
            self._plain if plain else bool(needs) and all(self._resumes.get(need) == "yes" for need in needs)
        )


_HOLD_NOTHING = HoldPolicy(False)


class ChatStreamReader(EventReader):
    """With a `stitcher`, the reply is the rest of an answer that `progress` has followed so far.

    `hides_usage` says that the worker asked for usage, and the caller did not.
    """

    def __init__(
        self,
        output: OutputBuffer,
        progress: ChatProgress,
        *,
        hold: HoldPolicy = _HOLD_NOTHING,
        stitcher: Stitcher | None = None,
        token_ids: TokenIdLog | None = None,
        hides_usage: bool = False,
    ) -> None:
        super().__init__()
        self._output, self._progress, self._stitcher, self._token_ids = output, progress, stitcher, token_ids
        self._hold, self._holding, self._hides_usage = hold, False, hides_usage
        self._done = b""
        # Most events are the last one with other text. They are recognised by that, and not parsed.
        self._template: EventTemplate | None = None
        self._template_has_ids = False
        output.set_trailer(progress.trailer)

    def take(self, event: bytes) -> bool:
        has_ids = False
        if ids := self._token_ids:
            event, has_ids = ids.take(event)
        if self._template and has_ids == self._template_has_ids:
            piece = self._template.text_of(event)
            if piece and self._progress.add_piece(piece):
                self.last_output = monotonic()
                return self._emit(event, 1)
        self._template = None
        return self._parse(event, has_ids)

    def _parse(self, event: bytes, has_ids: bool) -> bool:
        ids, payload = self._token_ids, sse.payload(event)
        if payload is None or (len(payload) < 9 and payload.strip() == sse.DONE):
            return self._take_other(event, payload)
        try:
            chunk = parse_chunk(payload)
        except msgspec.ValidationError:
            faults.check_event(event, payload)
            if self._stitcher:  # there is no telling whether the reader has had it
                raise diverged() from None
            self._progress.add_unreadable()
            return self._emit(event, 0)
        except ValueError:
            return self._take_other(event, payload)
        if chunk.error or not (chunk.choices or chunk.usage):
            faults.check_event(event, payload)
        for choice in chunk.choices or ():
            if choice.finish_reason in ABORT_REASONS:
                raise faults.failure(f"The engine gave up on the answer ({choice.finish_reason})")
        if ids and self._is_only_ids(ids, chunk, has_ids):
            return False
        if self._stitcher:
            return self._stitch(self._stitcher, payload)
        progress = self._progress
        if (piece := progress.piece_in(chunk)) and progress.add_piece(piece):
            tokens = 1
            if not any(choice.logprobs for choice in chunk.choices or ()):  # those differ every time
                self._template = EventTemplate.around(event, progress.steady_field, piece)
                self._template_has_ids = has_ids
        else:
            tokens = progress.add(chunk, payload)
        if tokens or self.last_output:
            self.last_output = monotonic()
        return self._emit_chunk(event, chunk, tokens)

    def _emit_chunk(self, event: bytes, chunk: ChatChunk, tokens: int) -> bool:
        if chunk.usage and self._hides_usage:
            if not chunk.choices:
                return False
            # Asked for usage, Ollama puts zeros on every chunk. Real counts beside a choice come from a
            # server that sends them unasked, so they stay.
            if not chunk.usage.completion_tokens:
                event = sse.encode(edit(sse.payload(event) or b"", {}, drop=("usage",)))
        return self._emit(event, tokens)

    def conclude(self, fault: AttemptResult | None) -> AttemptResult:
        if self._done and self._progress.close():
            self._output.hold(self._done)
        if self._progress.resume != "finished":
            return fault or _NO_FINISH
        return finish_answer(self._output, self._progress)

    def _is_only_ids(self, ids: TokenIdLog, chunk: ChatChunk, has_ids: bool) -> bool:
        """Whether the chunk came only to tell of tokens that a parser swallowed. Also checks the ids."""
        if not chunk.choices:
            return False
        if ids.prompt_ignored:
            raise ignored("ignored the token ids that it was given")
        choice = chunk.choices[0]
        if not has_ids:
            ids.complete &= not any(value for name, value in choice.parts.items() if name != "role")
            return False
        self.last_output = monotonic()
        return (
            ids.hide and choice.delta == {} and not (choice.finish_reason or choice.logprobs or chunk.usage)
        )

    def _stitch(self, stitcher: Stitcher, payload: bytes) -> bool:
        stitched = stitcher.stitch(loads(payload))
        if stitcher.saw_output:
            self.last_output = monotonic()
        if stitched:
            payload = dumps(stitched)
            chunk = parse_chunk(payload)
            self._emit_chunk(sse.encode(payload), chunk, self._progress.add(chunk, payload))
        if stitcher.stopped:
            raise faults.EndAttempt(AttemptResult("done"))
        return False

    def _take_other(self, event: bytes, payload: bytes | None) -> bool:
        """`[DONE]`, a comment, or an error in a form of its own."""
        if payload is None or payload.strip() != sse.DONE:
            faults.check_event(event, payload)
            return self._emit(event, 0)
        self._done = event  # it goes out with the attempt's end, and with whatever was held
        return True

    def _emit(self, event: bytes, tokens: int) -> bool:
        progress, hold, ids = self._progress, self._hold, self._token_ids
        if progress.resume == "restart":  # the job can start again for as long as it has no tokens
            if _PREFILL_PROGRESS in event:
                self._output.write(event, "restart")
            else:
                self._output.hold(event, tokens)
            return False
        if (progress.calls_tools and hold.tool_calls) or (
            hold.unresumable and not hold.surely_resumable(progress.plain, progress.needs)
        ):
            self._holding = True
        if self._holding:
            self._output.hold(event, tokens)
        elif self._output.write(
            event, progress.resume, tokens, progress.needs, ids.since_write() if ids else b""
        ):
            self._checkpoint()
        return False

    def _checkpoint(self) -> None:
        progress, ids = self._progress, self._token_ids
        if progress.continuable and progress.resume != "finished":
            self._output.checkpoint(
                progress.checkpoint(), progress.tokens, ids.since_checkpoint() if ids else None
            )


def finish_answer(output: OutputBuffer, progress: ChatProgress) -> AttemptResult:
    """Ends a finished answer, with whatever its engine did not live to send."""
    output.close(progress.trailer())
    return AttemptResult(
        "done",
        input_tokens=progress.input_tokens,
        cached_tokens=progress.cached_tokens,
        output_tokens=progress.tokens,
    )
