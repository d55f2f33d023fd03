"""Prefill/decode: what each half of a pair demands of a request, and the transfer between them.

The decode engine really connects to the prefill engine, at the address that the request names, and
asks for a room. So a wrong port, room or body fails here. It is stricter than the real engines, which
in some of these cases only hang, or quietly compute the prompt again.
"""

import asyncio
import contextlib
import functools
import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fabric.testing._http import HOST
from fabric.testing._replies import GeneratedReply
from fabric.testing._scheduler import Transfer
from fabric.testing._types import ErrorStatus, Received, Settings

_PATIENCE = 300  # seconds that a lone leg waits, as in SGLang
_FIRST_RDMA_PORT = 7671


@dataclass
class _Room:
    content: str = ""
    """A digest of what was prefilled, which the decode leg's must equal."""
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    emptied: asyncio.Event = field(default_factory=asyncio.Event)


class Handshakes:
    def __init__(self) -> None:
        self._rooms: dict[str, _Room] = {}
        self._transfers: set[asyncio.Task[None]] = set()

    def leg(self, engine: Settings, request: Received, reply: GeneratedReply) -> Transfer | None:
        """Checks the request, and returns this engine's half of the transfer."""
        body = request.json
        if engine.kind == "vllm":
            content = _digest([reply.prompt, request.headers.get("x-request-id")])
            if engine.role == "prefill":
                return self._nixl_prefill(engine, request, reply, content)
            return _nixl_decode(body.get("kv_transfer_params"), content)
        room, host, port = (_sglang if engine.kind == "sglang" else _fastdeploy)(engine, body)
        if engine.role == "decode":
            return functools.partial(_pull, host, port, room, _digest(body))
        _require((host, port) == (HOST, engine.link_port), "the request names another prefill engine")
        return functools.partial(self._offer, room, _digest(body), wait=True)

    def _nixl_prefill(
        self, engine: Settings, request: Received, reply: GeneratedReply, content: str
    ) -> Transfer:
        body, room = request.json, secrets.token_hex(8)
        params = body.get("kv_transfer_params") or {}
        _require(params.get("do_remote_decode") is True, "kv_transfer_params.do_remote_decode must be true")
        _require(not params.get("do_remote_prefill"), "kv_transfer_params.do_remote_prefill must be false")
        _require(not body.get("stream") and not body.get("stream_options"), "a prefill leg is not streamed")
        _require(reply.steps <= 1, "a prefill leg asks for one token")
        _require("x-request-id" in request.headers, "both legs carry X-Request-Id")
        reply.extra["kv_transfer_params"] = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [1, 2, 3],
            "remote_engine_id": engine.name,
            "remote_request_id": room,
            "remote_host": HOST,
            "remote_port": engine.link_port,
            "tp_size": engine.tp_size,
        }
        return functools.partial(self._offer, room, content, wait=False)

    def _room(self, name: str) -> _Room:
        if name not in self._rooms:
            self._rooms[name] = _Room()
            asyncio.get_running_loop().call_later(_PATIENCE, self._rooms.pop, name)
        return self._rooms[name]

    async def _offer(self, name: str, content: str, *, wait: bool) -> None:
        room = self._room(name)
        _require(not room.filled.is_set(), "this room has been used before")
        room.content = content
        room.filled.set()
        try:
            if wait:
                await asyncio.wait_for(room.emptied.wait(), _PATIENCE)
        except TimeoutError:
            raise ErrorStatus("no decode leg came", 500) from None

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Takes a decode engine's connection to the link port."""
        transfer = asyncio.create_task(self._hand_over(reader, writer))
        self._transfers.add(transfer)
        transfer.add_done_callback(self._transfers.discard)

    async def _hand_over(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            name, content = msgspec.json.decode(await reader.readline(), type=tuple[str, str])
            room = self._room(name)
            await asyncio.wait_for(room.filled.wait(), _PATIENCE)
            if room.emptied.is_set():
                writer.write(b"these blocks have been read and freed\n")
            elif room.content != content:
                writer.write(b"the two legs differ\n")
            else:
                room.emptied.set()
                writer.write(b"ok\n")

    def close(self) -> None:
        for transfer in self._transfers:
            transfer.cancel()


async def _pull(host: object, port: int, room: str, content: str) -> None:
    _require(host == HOST, "the prefill engine is not at that host")
    try:
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.closing(writer):
            writer.write(msgspec.json.encode([room, content]) + b"\n")
            verdict = (await reader.readline()).decode(errors="replace").strip()
    except (OSError, OverflowError):
        verdict = ""
    if verdict != "ok":
        raise ErrorStatus(f"KV transfer failed: {verdict or 'no prefill engine answers there'}", 500)


def _nixl_decode(params: dict[str, Any] | None, content: str) -> Transfer | None:
    if not params:
        return None  # vLLM then prefills for itself
    _require(params.get("do_remote_prefill") is True, "kv_transfer_params.do_remote_prefill must be true")
    for name in ("block_ids", "engine_id", "request_id", "host", "port"):
        _require(params.get(f"remote_{name}"), f"kv_transfer_params.remote_{name} is missing")
    host, port, room = params["remote_host"], params["remote_port"], params["remote_request_id"]
    return functools.partial(_pull, host, int(port), room, content)


def _sglang(engine: Settings, body: dict[str, Any]) -> tuple[str, object, int]:
    room, port = body.get("bootstrap_room"), body.get("bootstrap_port")
    _require(isinstance(room, int) and 0 <= room < 2**63, "bootstrap_room must be a 63-bit integer")
    _require(isinstance(port, int), "bootstrap_port must be an integer")
    return str(room), body.get("bootstrap_host"), body["bootstrap_port"]


def _fastdeploy(engine: Settings, body: dict[str, Any]) -> tuple[str, object, int]:
    _require(body.get("request_id"), "request_id is missing")
    info = body.get("disaggregate_info") or {}
    port, protocol, size = (
        info.get(k) for k in ("prefill_connector_port", "transfer_protocol", "decode_tp_size")
    )
    _require(isinstance(port, str) and port.isdecimal(), "prefill_connector_port must be a port, as text")
    _require(protocol in ("ipc", "rdma"), "transfer_protocol must be ipc or rdma")
    if engine.role == "prefill":
        fits = size == engine.tp_size or (size == 1 and protocol == "rdma")
        _require(fits, "decode_tp_size must equal this engine's, or over rdma be 1")
    else:
        own = {
            "decode_ip": HOST,
            "decode_connector_port": str(engine.link_port),
            "decode_device_ids": [str(rank) for rank in range(engine.tp_size)],
            "decode_rdma_ports": [str(_FIRST_RDMA_PORT + rank) for rank in range(engine.tp_size)],
            "decode_tp_size": engine.tp_size,
        }
        for name, value in own.items():
            _require(info.get(name) == value, f"disaggregate_info.{name} must be {value!r}")
    return str(body["request_id"]), info.get("prefill_ip"), int(info["prefill_connector_port"])


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise ErrorStatus(f"wrong handshake: {rule}")
