"""Steady load whose every answer is checked, and an HTTP client cheap enough to measure nginx with."""

import asyncio
import re
from dataclasses import dataclass, field
from time import perf_counter

import httptools
import msgspec

from benchmarks.rig import cpu
from fabric.bench.load import prompt
from fabric.errors import EngineError, FabricError
from fabric.protocol.routes import CHAT
from fabric.testing import read

API_KEY = "sk-benchmark"  # LiteLLM wants one, and the others ignore it
_TOGETHER = 0.0001
_CONTENT = re.compile(r'"(?:content|reasoning)": ?"([^"]+)"')


def is_whole(text, tokens, reasoning=""):
    try:
        return read(text, reasoning=reasoning).tokens == tokens
    except ValueError:
        return False


@dataclass
class Window:
    """What a crowd got, and what it cost, in one stretch of time."""

    seconds: float = 0
    tokens: int = 0
    answers: int = 0
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    """Seconds between two arrivals of one stream's tokens. Tokens that come together are one arrival."""
    cpu: dict[str, float] = field(default_factory=dict)

    @property
    def rate(self):
        return self.tokens / self.seconds

    def cost(self, *names):
        """Microseconds of CPU per token, of these processes or of all."""
        return sum(self.cpu[name] for name in names or self.cpu) / max(self.tokens, 1) * 1e6


class Crowd:
    """Callers who each ask again as soon as they have an answer, for the length of an `async with`.

    They join over `ramp` seconds. With that as long as one answer, their answers end evenly spread.
    """

    def __init__(self, target, callers, tokens, ramp=0.2, reasoning=0):
        """`reasoning` is how many of an answer's tokens are that."""
        self._reasoning = reasoning
        self._target, self._size, self._tokens, self._ramp = target, callers, tokens, ramp
        self._window = Window()
        self.whole = self.broken = 0

    async def __aenter__(self):
        self._callers = [asyncio.create_task(self._call(i / self._size)) for i in range(self._size)]
        await asyncio.sleep(self._ramp + 0.3)
        return self

    async def __aexit__(self, *_):
        for caller in self._callers:
            caller.cancel()
        for ending in await asyncio.gather(*self._callers, return_exceptions=True):
            if isinstance(ending, Exception):
                raise ending

    @property
    def lost_nothing(self):
        return self.whole > 0 and not self.broken

    async def watch(self, seconds, **processes):
        """Counts for so long, and with it the CPU of the named processes."""
        before = {name: cpu(process) for name, process in processes.items()}
        window = self._window = Window()
        began = perf_counter()
        await asyncio.sleep(seconds)
        self._window, window.seconds = Window(), perf_counter() - began
        window.cpu = {name: cpu(process) - before[name] for name, process in processes.items()}
        return window

    async def _call(self, place):
        await asyncio.sleep(place * self._ramp)
        question = prompt(100)
        while True:
            if await self._ask(question):
                self.whole += 1
                self._window.answers += 1
            else:
                self.broken += 1
                await asyncio.sleep(0.1)

    async def _ask(self, question):
        texts, last = [], perf_counter()

        def on_output(text):
            nonlocal last
            now = perf_counter()
            if not texts:
                self._window.first_tokens.append(now - last)
            elif now - last > _TOGETHER:
                self._window.gaps.append(now - last)
            last = now
            texts.append(text)
            self._window.tokens += 1

        try:
            await self._target.ask(question, self._tokens, on_output)
        except FabricError:
            return False
        return is_whole("".join(texts[self._reasoning :]), self._tokens, "".join(texts[: self._reasoning]))


class _Connection(asyncio.Protocol):
    def __init__(self):
        self._parser = httptools.HttpResponseParser(self)
        self._rest = b""
        self.on_output = self.ended = None

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self._end()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, data):
        events, _, self._rest = (self._rest + data).rpartition(b"\n\n")
        for text in _CONTENT.findall(events.decode()):
            self.on_output(text)

    def on_message_complete(self):
        self._rest = b""
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._end()

    def _end(self):
        if self.ended and not self.ended.done():
            self.ended.set_result(None)


class Wire:
    """A `fabric.bench` target for a loopback port. It parses only enough to find a simulated engine's
    tokens, and leaves it to them to show whether an answer is whole."""

    def __init__(self, port, key=API_KEY):
        self._port, self._idle = port, []
        self._head = (
            f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n"
            f"Authorization: Bearer {key}\r\nContent-Type: application/json\r\n"
        ).encode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self._idle:
            connection.transport.close()

    async def ask(self, question, max_tokens, on_output):
        messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
        body = msgspec.json.encode(
            {"model": "m", "messages": messages, "max_tokens": max_tokens, "stream": True}
        )
        connection = await self._connect()
        connection.on_output, connection.ended = on_output, asyncio.get_running_loop().create_future()
        connection.transport.write(b"%sContent-Length: %d\r\n\r\n%s" % (self._head, len(body), body))
        try:
            await connection.ended
        except asyncio.CancelledError:
            connection.transport.close()
            raise
        self._idle.append(connection)

    async def _connect(self):
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        try:
            return (await asyncio.get_running_loop().create_connection(_Connection, "127.0.0.1", self._port))[
                1
            ]
        except OSError as error:
            raise EngineError(str(error)) from None
