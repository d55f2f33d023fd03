import json

import aiohttp
import pytest

from fabric.protocol import sse
from fabric.protocol.chat import ChatAccumulator
from fabric.protocol.routes import CHAT


class Reply(ChatAccumulator):
    """All that came back for one request, however it ended."""

    status = None
    content = b""
    cut = False

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def payloads(self):
        return [sse.payload(event) for _, event in sse.split(self.content)]


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
def ask(http):
    """Posts a streamed chat, unless the fields say otherwise."""

    async def ask(engine, prompt="hi", *, route=CHAT, partial=None, headers=None, **fields):
        messages = [{"role": "user", "content": prompt}]
        if partial is not None:
            messages.append({"role": "assistant", "content": partial})
        question = {"messages": messages} if route == CHAT else {"prompt": prompt + (partial or "")}
        body, reply = {"model": "m", "stream": True, **question, **fields}, Reply()
        try:
            async with http.post(engine.url + route, json=body, headers=headers) as response:
                reply.status = response.status
                async for data in response.content.iter_any():
                    reply.content += data
        except aiohttp.ClientError:
            reply.cut = True
        for payload in reply.payloads or [reply.content]:
            reply.add(payload)
        return reply

    return ask
