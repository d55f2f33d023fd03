"""When the model says it: slots, model swaps, a prefix cache, and one decode step for all streams."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import msgspec

from fabric.fleet import find_model
from fabric.testing import _dialects
from fabric.testing._http import SSE, Connection
from fabric.testing._replies import PacedReply
from fabric.testing._tokenizer import CHARS_PER_TOKEN
from fabric.testing._types import ErrorStatus, Fault, Settings, Stats

INJECTED = "injected fault"
_BLOCK_TOKENS = 32
Transfer = Callable[[], Coroutine[Any, Any, None]]


class PrefixCache:
    """Blocks of prompts, each keyed by all that precedes it. The least recently used go first."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def admit(self, prompt: str, capacity: int) -> int:
        """Caches a prompt, and says how many of its tokens were there already."""
        size, keys = _BLOCK_TOKENS * CHARS_PER_TOKEN, [0]
        for end in range(size, len(prompt) + 1, size):
            keys.append(hash((keys[-1], prompt[end - size : end])))
        hits = sum(key in self._blocks for key in keys[1:])
        for key in reversed(keys[1:]):  # so a prompt's tail goes before its head, and hits are a prefix
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > capacity // _BLOCK_TOKENS:
            self._blocks.popitem(last=False)
        return hits * _BLOCK_TOKENS


@dataclass(eq=False, slots=True)
class Generation:
    connection: Connection
    reply: PacedReply
    fault: Fault | None = None
    transfer: Transfer | None = None
    """Its half of a prefill/decode handshake, which comes before the first token."""
    written: int = 0
    cached: int = 0
    prefilling: asyncio.Task[None] | None = None


class Scheduler:
    def __init__(self, settings: Settings, crash: Callable[[], None], terminate: Callable[[], None]) -> None:
        self.settings = settings
        self.counts = Stats()
        self._crash, self._terminate = crash, terminate
        self._loop = asyncio.get_running_loop()
        self._cache = PrefixCache()
        self._waiting: OrderedDict[Generation, None] = OrderedDict()
        self._running: dict[Generation, float] = {}  # with when each took its slot
        self._decoding: dict[Generation, None] = {}
        self._held: dict[Generation, None] = {}
        self._ticking = False
        self._loading: asyncio.TimerHandle | None = None

    def stats(self) -> Stats:
        now = self._loop.time()
        return msgspec.structs.replace(
            self.counts,
            waiting=len(self._waiting),
            running=len(self._running),
            held=len(self._held),
            busy=self.counts.busy + sum(now - began for began in self._running.values()),
            clock=now,
        )

    def add(self, generation: Generation) -> None:
        generation.connection.begin(generation.reply.status, generation.reply.content_type)
        generation.connection.on_hang_up = lambda: self._abort(generation)
        self._waiting[generation] = None
        if (calls := len(self._waiting) + len(self._running)) > self.counts.peak:
            self._loop.call_soon(self._loop.call_soon, self._note_peak, calls, self.counts.aborted)
        self.admit()

    def _note_peak(self, calls: int, aborted: int) -> None:
        """Two turns of the loop later, since a hang-up that came before a request may be read after it."""
        self.counts.peak = max(self.counts.peak, calls - (self.counts.aborted - aborted))

    def admit(self) -> None:
        while self._waiting and len(self._running) < self.settings.slots and not self.settings.sleeping:
            generation = next(iter(self._waiting))
            if self._loading or self.needs_load(generation.reply.model):
                self._load_when_idle(generation.reply.model)
                return
            del self._waiting[generation]
            self._running[generation] = self._loop.time()
            if self.settings.cache:
                generation.cached = self._cache.admit(generation.reply.prompt, self.settings.cache)
            self.counts.prompt_tokens += generation.reply.prompt_tokens
            self.counts.cached_tokens += generation.cached
            if self.settings.ping and generation.reply.content_type == SSE:
                self._loop.call_later(self.settings.ping, self._ping, generation)
            if self.settings.prefill or generation.transfer:
                generation.prefilling = self._loop.create_task(self._prefill(generation))
            else:
                self._decode(generation)

    def needs_load(self, model: str) -> bool:
        return bool(self.settings.load_time and model and not find_model(model, self.settings.loaded))

    def swap_in(self, model: str) -> None:
        """One model fits in memory, so this one replaces the last."""
        self.counts.loads += 1
        self.settings = self.settings.changed({"loaded": [find_model(model, self.settings.models) or model]})

    def _load_when_idle(self, model: str) -> None:
        """Requests are served in order, so those behind this one wait for the load too."""

        def loaded() -> None:
            self._loading = None
            self.swap_in(model)
            self.admit()

        if not self._running and not self._loading:
            self._loading = self._loop.call_later(self.settings.load_time, loaded)

    def _ping(self, generation: Generation) -> None:
        if generation in self._running and self.settings.ping:
            generation.connection.write(generation.reply.ping())
            self._loop.call_later(self.settings.ping, self._ping, generation)

    def release(self, tokens: int | None) -> None:
        for generation in [*self._running, *self._waiting]:
            if (fault := generation.fault) and fault.kind == "hold":
                further = Fault(kind="hold", after=fault.after + tokens) if tokens else None
                generation.fault = further
        held, self._held = self._held, {}
        for generation in held:
            self._decode(generation)

    def stop(self) -> None:
        """Forgets every request, and writes nothing more to any of them."""
        self._waiting.clear()
        for generation in list(self._running):
            self._leave(generation)

    async def _prefill(self, generation: Generation) -> None:
        if self.settings.role != "decode" or not generation.transfer:
            await self._compute_prompt(generation)
        try:
            if generation.transfer:
                await generation.transfer()
                self.counts.transfers += 1
        except ErrorStatus as refusal:
            self._refuse(generation, str(refusal), refusal.status)
        else:
            self._decode(generation)

    async def _compute_prompt(self, generation: Generation) -> None:
        reply, interval = generation.reply, self.settings.progress
        left = seconds = (reply.prompt_tokens - generation.cached) * self.settings.prefill
        while 0 < interval < left and reply.content_type == SSE:
            await asyncio.sleep(interval)
            left -= interval
            generation.connection.write(reply.progress(generation.cached, 1 - left / seconds))
        await asyncio.sleep(left)

    def _decode(self, generation: Generation) -> None:
        self._decoding[generation] = None
        self._step(generation)
        if self._decoding and not self._ticking:
            self._ticking = True
            self._next_tick(self._loop.time())

    def _next_tick(self, last: float) -> None:
        # A late tick is made up for, so that a busy machine does not slow the pace; a long pause is not.
        due = max(last + self.settings.pace, self._loop.time() - self.settings.pace)
        self._loop.call_at(due, self._tick, due)

    def _tick(self, due: float) -> None:
        for generation in list(self._decoding):
            if generation in self._decoding:  # another's step may have crashed the engine
                self._step(generation)
        self._ticking = bool(self._decoding)
        if self._ticking:
            self._next_tick(due)

    def _step(self, generation: Generation) -> None:
        reply, fault = generation.reply, generation.fault
        stop = min(fault.after, reply.steps) if fault else reply.steps
        count = stop - generation.written
        if self.settings.pace:
            count = min(count, 1)
        data = next(reply.pieces) if count == 1 else b"".join(next(reply.pieces) for _ in range(count))
        generation.written += count
        self.counts.tokens += count
        if generation.written == stop and not fault:
            self.counts.finished += 1
            self._leave(generation)
            generation.connection.write(data + reply.ending(generation.cached), last=True)
            return
        if data:
            generation.connection.write(data)
        if generation.written == stop and fault:
            self._apply_fault(generation, fault)

    def _apply_fault(self, generation: Generation, fault: Fault) -> None:
        connection = generation.connection
        match fault.kind:
            case "hold":
                del self._decoding[generation]
                self._held[generation] = None
            case "crash":
                self._crash()
            case "term":
                self._terminate()
            case "end":
                self._leave(generation)
                connection.write(b"", last=True)
            case "error" if generation.reply.content_type == SSE:
                self._leave(generation)
                connection.write(
                    generation.reply.error_event(self.settings, INJECTED, fault.status), last=True
                )
            case "error" if not connection.begun:
                self._refuse(generation, INJECTED, fault.status)
            case _:  # a cut, or an error in a body that has no way to say so
                self._leave(generation)
                connection.close()

    def _refuse(self, generation: Generation, message: str, status: int) -> None:
        self._leave(generation)
        generation.connection.reply(_dialects.error_body(message, status), status)

    def _abort(self, generation: Generation) -> None:
        self.counts.aborted += 1
        self._leave(generation)

    def _leave(self, generation: Generation) -> None:
        generation.connection.on_hang_up = None
        for place in (self._waiting, self._decoding, self._held):
            place.pop(generation, None)
        if generation.prefilling:
            generation.prefilling.cancel()
        if (began := self._running.pop(generation, None)) is not None:
            self.counts.busy += self._loop.time() - began
        if self._waiting:
            self._loop.call_soon(self.admit)
