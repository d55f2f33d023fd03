"""Simulated prefill and decode engines accept the real engines' handshakes, and no others."""

import asyncio

import pytest

from fabric.testing import read
from tests.support import eventually

NIXL = {"stream": False, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
ID = {"X-Request-Id": "1"}


def pair(rig, kind):
    return rig.engine(kind=kind, role="prefill", name="p"), rig.engine(kind=kind, role="decode", name="d")


def sglang(prefill, decode, **changes):
    fields = {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": prefill.settings.link_port,
        "bootstrap_room": 7,
    }
    return fields | changes


def fastdeploy(prefill, decode, **changes):
    info = {
        "prefill_ip": "127.0.0.1",
        "decode_ip": "127.0.0.1",
        "prefill_connector_port": str(prefill.settings.link_port),
        "decode_connector_port": str(decode.settings.link_port),
        "decode_device_ids": ["0"],
        "decode_rdma_ports": ["7671"],
        "transfer_protocol": "ipc",
        "decode_tp_size": 1,
    }
    return {"request_id": "r", "disaggregate_info": info | changes}


async def test_nixl_blocks_are_read_once_and_for_the_same_request(rig, ask):
    prefill, decode = pair(rig, "vllm")
    params = (await ask(prefill, headers=ID, **NIXL)).json["kv_transfer_params"]

    async def status(prompt="hi", headers=ID, **changes):
        return (await ask(decode, prompt, headers=headers, kv_transfer_params=params | changes)).status

    assert await status("another prompt") == await status(headers={"X-Request-Id": "2"}) == 500
    assert await status(remote_block_ids=None) == await status(do_remote_prefill=False) == 400
    assert [await status(), await status()] == [200, 500]
    assert prefill.stats().transfers == decode.stats().transfers == 1


@pytest.mark.parametrize(
    "changes", [{"stream": True}, {"max_tokens": 2}, {"min_tokens": 5}, {"kv_transfer_params": None}]
)
async def test_nixl_prefill_refuses_an_ordinary_request(rig, ask, changes):
    assert (await ask(rig.engine(role="prefill"), headers=ID, **NIXL | changes)).status == 400


@pytest.mark.parametrize("fields", [sglang, fastdeploy])
async def test_both_legs_run_at_once_with_one_body(rig, ask, fields):
    prefill, decode = pair(rig, fields.__name__)
    body = fields(prefill, decode)
    waiting = asyncio.create_task(ask(prefill, **body))
    assert (await ask(decode, temperature=1, **body)).status == 500
    assert not waiting.done()
    assert read((await ask(decode, **body)).text)[:2] == (16, ("d",))
    assert read((await waiting).text).tokens == 1
    assert (await ask(prefill, **body)).status == 400, "a room serves one attempt"


@pytest.mark.parametrize(
    ("fields", "role", "changes"),
    [
        (sglang, "decode", {"bootstrap_room": None}),
        (sglang, "prefill", {"bootstrap_room": 2**63}),
        (sglang, "prefill", {"bootstrap_port": 1}),
        (sglang, "decode", {"bootstrap_host": None}),
        (fastdeploy, "prefill", {"prefill_connector_port": 1}),
        (fastdeploy, "prefill", {"decode_tp_size": 2}),
        (fastdeploy, "decode", {"decode_device_ids": [0]}),
        (fastdeploy, "decode", {"transfer_protocol": ["ipc"]}),
    ],
)
async def test_a_wrong_field_is_refused(rig, ask, fields, role, changes):
    prefill, decode = pair(rig, fields.__name__)
    reply = await ask(prefill if role == "prefill" else decode, **fields(prefill, decode, **changes))
    assert reply.status == 400
    assert "wrong handshake" in reply.json["error"]["message"]


async def test_decode_fails_when_its_prefill_engine_dies(rig, ask):
    prefill, decode = pair(rig, "sglang")
    leg = asyncio.create_task(ask(decode, **sglang(prefill, decode)))
    await eventually(lambda: decode.stats().running)
    prefill.kill()
    assert (await leg).status == 500
