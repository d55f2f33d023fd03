"""An engine played byte by byte on the test's own event loop, and an attempt's output as a worker gets it."""

import asyncio
import contextlib
import itertools
import json
from collections import deque
from dataclasses import dataclass, field

from fabric.jobs import AttemptResult, Checkpoint, Delivered, Head, Request
from fabric.protocol import routes
from fabric.protocol.chat import ChatAccumulator
from fabric.testing import Received
from fabric.worker.engine.call import EngineCall

SSE, JSON = "text/event-stream", "application/json"
ASKS_USAGE = {"stream_options": {"include_usage": True}}
"""What a worker adds to a streamed request."""
DONE = b"data: [DONE]\n\n"
CLOSE, HANG = object(), object()
"""Steps of a reply, beside bytes to write and seconds to wait."""


class ScriptedEngine:
    """Answers each POST with the next of `replies`, and each GET from `pages`. One write is one read."""

    def __init__(self, tls=None):
        self._tls = tls
        self.replies, self.pages, self.requests = deque(), {}, []
        self.connections = 0
        self.answers_probes = True
        """Whether it passes the probe for text by itself, and keeps that out of `requests`."""
        self.open = {}

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._tls)
        self.url = (
            f"{'https' if self._tls else 'http'}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        )
        return self

    async def __aexit__(self, *_):
        await self.die()

    def poses_as(self, owner):
        self.pages["/v1/models"] = document({"data": [{"id": "m", "owned_by": owner}]})
        if owner == "ollama":
            self.pages["/api/version"] = document({"version": "0.24.0"})

    def stop_listening(self):
        self._server.close()

    async def die(self):
        self.stop_listening()
        await self.hang_up()

    async def hang_up(self):
        for writer in self.open:
            writer.close()
        await asyncio.gather(*self.open.values())

    async def _serve(self, reader, writer):
        self.connections += 1
        self.open[writer] = asyncio.current_task()
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while not writer.is_closing():
                await self._play(self._reply_to(await _read_request(reader)), reader, writer)
        del self.open[writer]

    def _reply_to(self, request):
        if request.method == "GET":
            return self.pages.get(request.route) or document({}, 404)
        if self.answers_probes and b"hippopot" in request.body:
            return reply(says("am", "us"))
        self.requests.append(request)
        return self.replies.popleft() if self.replies else document({"error": "no reply is scripted"}, 500)

    async def _play(self, steps, reader, writer):
        for step in steps:
            if step is CLOSE:
                writer.close()
            elif step is HANG:
                await reader.read()
            elif isinstance(step, bytes):
                writer.write(step)
                await writer.drain()
                for _ in range(2):  # the client reads on the loop's next turn
                    await asyncio.sleep(0)
            else:
                await asyncio.sleep(step)


async def _read_request(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {}
    for name, _, value in (line.partition(": ") for line in lines):
        assert name.lower() not in headers
        headers[name.lower()] = value
    method, route, _ = first.split(" ")
    return Received(method, route, headers, await reader.readexactly(int(headers.get("content-length", 0))))


def head(content_type=SSE, status=200, framing="Transfer-Encoding: chunked"):
    return f"HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\n{framing}\r\n\r\n".encode()


def frame(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def reply(*steps, content_type=SSE, status=200):
    """A chunked reply. It ends well unless its last step is CLOSE or HANG."""
    body = [frame(step) if isinstance(step, bytes) else step for step in steps if step != b""]
    broken = steps and steps[-1] in (CLOSE, HANG)
    return [head(content_type, status), *body, CLOSE if broken else frame(b"")]


def document(value, status=200):
    return reply(json.dumps(value).encode(), content_type=JSON, status=status)


def cut(data, random, pieces=12):
    places = sorted(random.sample(range(1, len(data)), min(pieces, len(data)) - 1))
    return [data[start:end] for start, end in itertools.pairwise([0, *places, len(data)])]


def event(value):
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False).encode()


def chunk(content=None, *, finish=None, index=0, id="first", **delta):
    delta |= {} if content is None else {"content": content}
    return event({"id": id, "choices": [{"index": index, "delta": delta, "finish_reason": finish}]})


def call_piece(index, arguments, name=None, id=None):
    opening = {"id": id or f"call-{name}", "type": "function"} if name else {}
    function = {"name": name, "arguments": arguments} if name else {"arguments": arguments}
    return chunk(tool_calls=[{"index": index, **opening, "function": function}])


def usage(prompt, completion):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return event({"id": "first", "choices": [], "usage": counts})


def says(*words, id="first", finish="stop"):
    """A chat stream. With no `finish` it breaks off."""
    events = [chunk("", role="assistant", id=id), *(chunk(word, id=id) for word in words)]
    return b"".join([*events, chunk(finish=finish, id=id), DONE] if finish else events)


def payloads(stream):
    """The JSON of a tidy stream's events."""
    return [json.loads(line[6:]) for line in stream.split(b"\n") if line.startswith(b"data: {")]


def answer_in(stream, index=0):
    answer = ChatAccumulator(index)
    for payload in payloads(stream):
        answer.add(json.dumps(payload).encode())
    return answer


@dataclass
class Output:
    """The sink of one attempt, and how that ended."""

    head: Head | None = None
    data: bytes = b""
    resume: str = "restart"
    tokens: int = 0
    trailer: object = field(default=bytes, compare=False)
    result: AttemptResult | None = None
    writes: list = field(default_factory=list, compare=False)
    needs: tuple = ()
    model: object = field(default=None, compare=False)
    response_id: str = field(default="", compare=False)
    earlier: Delivered = field(default=Delivered(), compare=False)
    checkpoints: list = field(default_factory=list, compare=False)
    token_ids: list = field(default_factory=list, compare=False)

    def begin(self, head):
        assert self.head is None
        self.head = head

    def write(self, data, resume, tokens, needs=(), token_ids=b""):
        assert self.head
        self.needs = needs
        self.token_ids.append(token_ids)
        self.data, self.resume, self.tokens = self.data + data, resume, self.tokens + tokens
        self.writes.append((data, resume, self.trailer()))

    def note_held(self):
        pass

    def checkpoint(self, events, tokens, token_ids):
        start = self.checkpoints[-1].end if self.checkpoints else self.earlier.checkpointed
        end = self.earlier.size + len(self.data)
        self.checkpoints.append(Checkpoint(start, end, events.decode(), tokens, token_ids))

    @property
    def delivered(self):
        """What Redis would hand to the next attempt."""
        earlier, checkpoints = self.earlier, (*self.earlier.checkpoints, *self.checkpoints)
        if not self.data:
            return earlier
        tail = (earlier.tail + self.data)[checkpoints[-1].end - earlier.checkpointed if checkpoints else 0 :]
        ids = b"".join([earlier.token_ids or b"", *self.token_ids]) if self.token_ids[-1] else None
        return Delivered(tail, checkpoints, ids, earlier.model or self.model)

    @property
    def kind(self):
        return self.result.kind


def chat(**fields):
    return {"model": "m", "messages": [{"role": "user", "content": "hi"}], "stream": True} | fields


async def attempt(engine, body=None, route=routes.CHAT, *, headers=None, **call):
    """Runs one attempt at a JSON request. `call` has the other fields of an EngineCall."""
    body = body or chat()
    model, streamed = body.get("model"), bool(body.get("stream"))
    request = Request(route, json.dumps(body).encode(), model, streamed, headers=headers or {})
    return await run(engine, request, **call)


async def run(engine, request, delivered=b"", **call):
    """`delivered` is the job's earlier output, as bytes or as an attempt's `delivered`."""
    output = Output(earlier=Delivered(delivered) if isinstance(delivered, bytes) else delivered)
    call = EngineCall(request=request, delivered=output.earlier, **{"engine_model": request.model} | call)
    output.result = await engine.run(call, output)
    return output
