"""Large bodies on a slow link hold up neither heartbeats, nor tokens, nor small submits."""

import asyncio
import json
import random

import pytest

import fabric
from fabric.bus import Bus
from fabric.core.session import Session
from fabric.jobs import JobOptions, Request
from fabric.protocol.routes import CHAT
from tests.faults.streams import Streams
from tests.support import eventually
from tests.support.access import TlsRedis
from tests.support.slow_link import SlowLink

pytestmark = pytest.mark.standalone

MB = 10**6


def chat(size):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "padding": "x" * size}
    return Request(CHAT, json.dumps(body).encode(), "m", False)


async def test_a_worker_stays_alive_and_its_streams_flow_while_it_takes_20_mb_requests(rig):
    engine, link = rig.engine(), rig.own(SlowLink(rig.redis.port))
    worker = rig.worker(engine, "--redis", link.url, "--capacity", 13)
    async with Session(rig.url) as session:
        client = fabric.AsyncClient(session)
        streams = await Streams.held(client, [engine], 4)
        placeholders = await Streams.held(client, [engine], 9)  # so that the large jobs all start at once
        # More than a pool's shared connections. They need 14 s of the link, and a heartbeat lasts 5 s.
        large = [await session.submit(chat(20 * MB), JobOptions()) for _ in range(9)]
        await asyncio.gather(*map(session.cancel, placeholders.jobs), placeholders.endings())
        await eventually(lambda: rig.redis.client.info("stats")["total_net_output_bytes"] > 10 * MB)
        for tokens in (6, 7, 8):
            engine.release(tokens=1)
            await streams.reach(tokens)
        assert engine.stats().requests == 13  # those tokens overtook every body

        await asyncio.gather(*(session.cancel(job) for job in large[1:]))
        engine.release()
        results = [*await streams.whole(), await client.job(large[0]).result()]
    assert {result.attempts for result in results} == {1}
    assert "given this worker up" not in worker.log


async def test_a_clients_small_submits_and_reads_overtake_its_large_ones(rig):
    rig.worker(rig.engine())
    async with Session(rig.own(SlowLink(rig.redis.port, delay=0.005)).url) as session:
        client = fabric.AsyncClient(session)
        await client.generate("so that the scripts are loaded", max_tokens=1)
        options = JobOptions(requires=("nobody",))
        large = [asyncio.create_task(session.submit(chat(20 * MB), options)) for _ in range(3)]
        await eventually(lambda: rig.redis.client.info("stats")["total_net_input_bytes"] > MB)
        await client.generate("hi", max_tokens=1)
        await session.submit(chat(MB // 2), options)
        assert not any(task.done() for task in large[2:])
        await asyncio.gather(*large)


async def test_a_call_times_out_only_when_nothing_moves(rig, monkeypatch):
    monkeypatch.setattr("fabric.bus.pool.REPLY_TIMEOUT", 1)
    rig.redis.client.set("large", value := b"x" * (2 * MB), ex=60)
    bus = Bus(rig.own(SlowLink(rig.redis.port, megabits=8, delay=0)).url)
    assert await bus.pool("{0}").call("GET", "large") == value  # in two seconds
    await bus.aclose()


async def test_a_large_value_goes_up_whole_and_comes_down_in_chunks(rig):
    server = rig.use(TlsRedis)
    bus = Bus(rig.url)
    pool, value = bus.pool("{0}"), random.Random(0).randbytes(5 * 2**20 + 1)
    await pool.call("SET", "large", value)
    assert await pool.download("large", len(value)) == value
    assert server.client.info("commandstats")["cmdstat_getrange"]["calls"] == 6
    await pool.call("DEL", "large")
    assert [await pool.download("large", size) for size in (0, 10, len(value))] == [None] * 3
    await bus.aclose()
