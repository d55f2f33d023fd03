"""Recorded streams of each API are cut at random bytes, once or several times, and must come out whole."""

import asyncio
import json
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fabric.protocol import routes
from fabric.worker.engine import output
from fabric.worker.engine.engine import Engine
from tests import captures
from tests.engines.finals import final_message
from tests.engines.scripted import CLOSE, DONE, ScriptedEngine, attempt, call_piece, chunk, cut, reply, usage

NAMES = [
    f"vllm/{api}_{kind}_stream"
    for api in ("chat", "responses", "messages")
    for kind in ("reasoning", "tools", "json")
]


class RecordedEngine(ScriptedEngine):
    """Plays a recording. Given a prefix in llama.cpp's fields, it says the rest of the recorded answer."""

    def __init__(self, capture, answer, cuts, random):
        super().__init__()
        self._capture, self._answer, self._cuts, self._random = capture, answer, cuts, random

    def _reply_to(self, request):
        if request.method == "GET":
            return super()._reply_to(request)
        last = request.json.get("messages", [{}])[-1]
        if b"hippopot" in request.body:
            word = "Z" if "response_format" in request.json else "am"
            counts = usage(len(last["content"]), 1)  # so it does not trim a prefix
            return reply(
                chunk(word) if last["content"] else chunk(reasoning_content=word),
                chunk(finish="length"),
                counts,
                DONE,
            )
        stream = self._rest(last) if last.get("role") == "assistant" else self._capture.body
        if request.route == routes.CHAT != self._capture.route and last.get("role") != "assistant":
            stream = self._rest({})
        if not self._cuts:
            return reply(stream)
        return reply(stream[: round(self._cuts.pop() * len(stream))], CLOSE)

    def _rest(self, prefix):
        answer, events = self._answer, [chunk("", role="assistant", id="second")]
        for field, whole in (("reasoning_content", answer.reasoning), ("content", answer.text)):
            said = prefix.get(field, "").lstrip()
            assert whole.startswith(said) or whole == said.rstrip()
            if rest := whole[len(said) :]:
                events += [
                    chunk(**{field: piece.decode()}, id="second")
                    for piece in cut(rest.encode(), self._random)
                ]
        for index, (name, arguments) in enumerate(answer.calls):
            first, *more = (piece.decode() for piece in cut(json.dumps(arguments).encode(), self._random))
            events += [
                call_piece(index, first, name, id=f"call-{index}"),
                *(call_piece(index, piece) for piece in more),
            ]
        return b"".join(
            [*events, chunk(finish="tool_calls" if answer.calls else "stop"), usage(500, 9), DONE]
        )


async def read_through(capture, answer, cuts, seed):
    async with RecordedEngine(capture, answer, cuts, Random(seed)) as server:
        server.poses_as("llamacpp")
        engine, stream, delivered = Engine(server.url), b"", b""
        await engine.describe()
        for _ in range(len(cuts) + 1):
            last = await attempt(engine, capture.request, capture.route, delivered=delivered)
            stream, delivered = stream + last.data, last.delivered
            if last.kind != "crashed":
                break
        engine.close()
    assert last.kind == "done", last.result
    return stream


@pytest.mark.parametrize("name", NAMES)
@settings(
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
@given(
    cuts=st.lists(st.integers(1, 999).map(lambda n: n / 1000), min_size=1, max_size=4),
    seed=st.integers(0, 99),
)
def test_the_final_message_is_the_unbroken_one(monkeypatch, name, cuts, seed):
    monkeypatch.setattr(output, "CHECKPOINT_EVERY", 2000)
    capture, api = captures.load(name), name.removeprefix("vllm/").partition("_")[0]
    unbroken = final_message(api, capture.body)
    assert final_message(api, asyncio.run(read_through(capture, unbroken, cuts, seed))) == unbroken
