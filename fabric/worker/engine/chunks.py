"""Reads a streamed chat or completions reply. This is the path of almost every token."""

from time import monotonic

import msgspec

from fabric.jobs import AttemptResult
from fabric.protocol import answer, sse
from fabric.worker.engine import faults
from fabric.worker.engine.readers import EventReader, Outlet
from fabric.worker.resume.progress import Progress
from fabric.worker.resume.stitch import Seam, diverged

_NO_FINISH = AttemptResult("failed", "The engine's stream ended with no finish reason")


class ChunkReader(EventReader):
    """With `hold`, it keeps back output from the first chunk that could not be continued.

    That is the very first, unless the engine `continues`.
    """

    def __init__(
        self, outlet: Outlet, progress: Progress, seam: Seam | None, *, hold: bool, continues: bool
    ) -> None:
        super().__init__(outlet)
        self._progress, self._seam = progress, seam
        self._hold, self._continues = hold, continues
        self._done = b""
        outlet.foresee(progress.closing)

    def take(self, event: bytes) -> bool:
        payload = sse.payload(event)
        if payload is None or (len(payload) < 9 and payload.strip() == sse.DONE):
            return self._take_other(event, payload)
        try:
            chunk = answer.parse(payload)
        except msgspec.ValidationError:
            faults.check_event(event, payload)
            if self._seam:  # there is no telling whether the reader has had it
                raise diverged() from None
            self._progress.add_unreadable()
            return self._emit(event, 0)
        except ValueError:
            return self._take_other(event, payload)
        if chunk.error or not (chunk.choices or chunk.usage):
            faults.check_event(event, payload)
        for choice in chunk.choices or ():
            if choice.finish_reason in faults.ABORTS:
                raise faults.failure(f"The engine gave up on the answer ({choice.finish_reason})")
        if self._seam:
            return self._join(self._seam, payload)
        tokens = self._progress.add(chunk, payload)
        if tokens or self.heard:
            self.heard = monotonic()
        return self._emit(event, tokens)

    def conclude(self, fault: AttemptResult | None) -> AttemptResult:
        if self._done and self._progress.close():
            self._outlet.keep(self._done)
        if self._progress.resume != "finished":
            return fault or _NO_FINISH
        return close(self._outlet, self._progress)

    def _join(self, seam: Seam, payload: bytes) -> bool:
        joined = seam.join(answer.loads(payload))
        if seam.heard:
            self.heard = monotonic()
        if joined:
            payload = answer.dumps(joined)
            self._emit(sse.encode(payload), self._progress.add(answer.parse(payload), payload))
        if seam.stopped:
            raise faults.Stop(AttemptResult("done"))
        return False

    def _take_other(self, event: bytes, payload: bytes | None) -> bool:
        """`[DONE]`, a comment, or an error in a form of its own."""
        if payload is None or payload.strip() != sse.DONE:
            faults.check_event(event, payload)
            return self._emit(event, 0)
        self._done = event  # it goes out with the attempt's end, and with whatever was held
        return True

    def _emit(self, event: bytes, tokens: int) -> bool:
        progress = self._progress
        if progress.resume == "restart" or (self._hold and not (self._continues and progress.plain)):
            self._outlet.keep(event, tokens)
        else:
            self._outlet.write(event, progress.resume, tokens)
        return False


def close(outlet: Outlet, progress: Progress) -> AttemptResult:
    """Ends a finished answer, with whatever its engine did not live to send."""
    outlet.close(progress.closing())
    return AttemptResult("done", input_tokens=progress.input_tokens, output_tokens=progress.tokens)
