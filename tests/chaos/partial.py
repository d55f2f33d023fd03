"""Partial failures and bad neighbours. Each must hurt only itself."""

import contextlib
import functools
import json
import socket
import subprocess
import sys
import time

from fabric.protocol.routes import CHAT
from tests.chaos.faults import Harm
from tests.chaos.fleet import STALL_TIMEOUT, Member

_STALLED_READERS = 4


def kinds(fleet):
    sites, mixed = fleet.sites, [site for site in fleet.sites if site.engine.settings.role == "mixed"]
    vllms = [site for site in mixed if site.engine.settings.kind == "vllm"]
    found = [
        ("engine failing fast", Harm.SICK_ENGINE, sites, functools.partial(fail_all, delay=0)),
        ("engine failing slowly", Harm.SICK_ENGINE, sites, functools.partial(fail_all, delay=1.5)),
        ("engine answering 401", Harm.SICK_ENGINE, sites, change_key),
        ("engine silent", Harm.SICK_ENGINE, sites, go_silent),
        ("engine asleep", Harm.SICK_ENGINE, vllms, sleep),
        ("engine terminated", Harm.SICK_ENGINE, vllms, terminate),
        ("tenant flooding", Harm.NONE, [Member("flood", None)], functools.partial(flood, fleet.rig.url)),
        ("readers stalling", Harm.NONE, mixed, functools.partial(stall_readers, fleet.gateways)),
    ]
    if fleet.topology == "endpoint":
        found.append(("primary demoted", Harm.OUTAGE | Harm.ATTEMPTS, [fleet.redis], demote_primary))
    return found


def fail_all(site, seconds, *, delay):
    """Its health check passes all the while."""
    site.engine.inject("status", status=500, times=None, delay=delay)
    time.sleep(seconds + delay)
    site.engine.clear()


def change_key(site, seconds):
    site.engine.configure(api_key="changed")
    time.sleep(seconds)
    site.engine.configure(api_key="")


def go_silent(site, seconds):
    site.engine.inject("hold", after=2, times=None)
    time.sleep(seconds + STALL_TIMEOUT / 2)
    site.engine.release()


def sleep(site, seconds):
    site.engine.configure(sleeping=True)
    time.sleep(seconds)
    site.engine.configure(sleeping=False)


def terminate(site, seconds):
    site.collect()
    site.engine.inject("term", after=3)
    time.sleep(seconds)
    site.engine.start()
    site.peak_unreliable = False


def demote_primary(redis, _seconds):
    redis.process.switch_over()


def flood(url, _tenant, seconds):
    command = [sys.executable, "-m", "tests.chaos.flood", url, str(seconds)]
    flooder = subprocess.run(command, capture_output=True, text=True)
    assert flooder.returncode == 0, flooder.stderr


def stall_readers(gateways, site, seconds):
    """Some ask for more than a socket's buffers hold and read none of it. Others send half a header."""
    chunk = {"id": "c", "choices": [{"index": 0, "delta": {"content": "x" * 2**17}, "finish_reason": None}]}
    last = {"id": "c", "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    events = [f"data: {json.dumps(each)}\n\n" for each in [chunk] * 48 + [last]]
    site.engine.reply(*events, "data: [DONE]\n\n", when="never read", times=_STALLED_READERS)
    body = json.dumps({"model": "m", "stream": True, "messages": [{"role": "user", "content": "never read"}]})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Fabric-Tenant: stalled\r\n"
    request = f"{head}X-Fabric-Requires: {site.name}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with contextlib.ExitStack() as sockets:
        for number, sent in enumerate([request] * _STALLED_READERS + [head] * 50):
            connection = sockets.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            with contextlib.suppress(OSError):  # another fault may have killed that gateway
                connection.connect(("127.0.0.1", gateways[number % len(gateways)].process.port))
                connection.sendall(sent.encode())
        time.sleep(seconds + 1)
    site.engine.clear()
