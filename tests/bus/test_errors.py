"""A script's own failure is told apart from an outage, and is logged."""

import logging

import pytest

import fabric
from fabric.bus import Bus
from fabric.bus.errors import ScriptError
from fabric.bus.scripts import Script
from fabric.logs import RateLimitedLog


def script(name, text):
    made = Script(name)
    made.text = text
    return made


@pytest.mark.parametrize(
    "text",
    [
        "return nil + 1",
        "return cjson.decode(ARGV[1])",
        "return redis.call('INCRBY', KEYS[1], ARGV[1])",
        "this is not Lua",
    ],
)
async def test_a_failing_script_is_no_outage_and_is_logged_once(rig, caplog, text):
    bus = Bus(rig.url)
    pool, key = bus.pool("{0}"), f"{bus.prefix}{{0}}:unused"
    for _ in range(3):
        with pytest.raises(ScriptError, match="broken") as caught:
            await pool.run(script("broken", text), [key], ["a private prompt"])
    assert not isinstance(caught.value, fabric.BusUnavailable)
    [record] = caplog.records
    assert "broken" in record.message and "user_script" in record.message
    assert "private" not in record.message
    assert await pool.call("PING") == b"PONG"
    await bus.aclose()


def test_a_rate_limited_log_counts_what_it_leaves_out(caplog, monkeypatch):
    log = RateLimitedLog(logging.getLogger("fabric.test"), interval=10)
    for now, key in [(0, "a"), (1, "a"), (2, "b"), (9, "a"), (10, "a"), (30, "a")]:
        monkeypatch.setattr("fabric.logs.time.monotonic", lambda now=now: now)
        log.error("%s at %d", key, now, key=key)
    assert caplog.messages == ["a at 0", "b at 2", "a at 10 (2 more like it were not logged)", "a at 30"]
