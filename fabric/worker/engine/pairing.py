"""Prefill and decode on two engines: who may be paired, and what each leg is sent."""

import hashlib
import socket
import uuid
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct

from fabric.errors import InvalidRequest
from fabric.fleet import Role
from fabric.protocol import answer, routes
from fabric.protocol.body import edit
from fabric.protocol.params import MINIMUMS
from fabric.text import printable
from fabric.worker.engine.address import bracketed, is_loopback
from fabric.worker.engine.call import Leg
from fabric.worker.engine.discovery import Discovery

__all__ = ["Leg", "Pairing", "find", "shape"]

Port = Annotated[int, Meta(ge=1, le=65535)]


class Pairing(Struct, frozen=True):
    """The fields of the same names in a worker's Profile."""

    pairs_with: tuple[str, ...] = ()
    prefill_first: bool = False
    peer: dict[str, Any] = {}


class _Peer(Struct, kw_only=True, forbid_unknown_fields=True):
    """What `--peer` can set."""

    host: str
    group: str = ""
    """Engines pair only within a group, such as the machines on one RDMA network."""


class _SGLangPeer(_Peer, kw_only=True):
    bootstrap_port: Port = 8998


class _FastDeployPeer(_Peer, kw_only=True):
    connector_port: Port
    device_ids: list[str]
    rdma_ports: list[str] = []
    transfer_protocol: list[Literal["ipc", "rdma"]] = []
    tp_size: Annotated[int, Meta(ge=0)] = 0


P = TypeVar("P", bound=_Peer)


async def find(engine: Discovery, host: str, role: Role, overrides: Mapping[str, str]) -> Pairing:
    """Takes what the engine tells, and `overrides` for the rest. Raises InvalidRequest or EngineError."""
    if role == "mixed":
        return Pairing()
    provider = (await engine.describe()).provider
    peer: _Peer
    if provider == "vllm":  # its prefill reply says where the blocks are
        peer, tags = _read(_Peer, {"host": host}, overrides), [""]
    elif provider == "sglang":
        info = await engine.document("/server_info", "/get_server_info")
        if (mode := info.get("disaggregation_mode", role)) != role:
            raise InvalidRequest(
                f"--role is {role}, but SGLang's --disaggregation-mode is {printable(str(mode))}"
            )
        told = {"host": host, "bootstrap_port": info.get("disaggregation_bootstrap_port")}
        peer = _read(_SGLangPeer, told, overrides)
        tags = _sglang_tags(peer, role, info)
    elif provider == "fastdeploy":  # it tells these only to its own router
        peer = _read(_FastDeployPeer, {"host": host}, overrides)
        tags = _fastdeploy_tags(peer, role)
    else:
        raise InvalidRequest(f"--role {role} needs vLLM, SGLang or FastDeploy, and this engine is {provider}")
    pairs_with = tuple(dict.fromkeys(":".join(filter(None, (provider, peer.group, tag))) for tag in tags))
    return Pairing(pairs_with, provider == "vllm", msgspec.to_builtins(peer))


def shape(provider: str, leg: Leg, route: str, body: bytes) -> tuple[bytes, dict[str, str]]:
    """The leg's body and extra headers. Both legs derive the same ids, and every attempt has new ones."""
    digest = hashlib.blake2b(leg.attempt.encode(), digest_size=16).digest()
    request_id = str(uuid.UUID(bytes=digest, version=4))
    if provider == "vllm":
        if leg.role == "prefill":
            body = _vllm_prefill(route, body)
        elif leg.handoff:
            body = edit(body, {"kv_transfer_params": answer.loads(leg.handoff)})
        return body, {"X-Request-Id": request_id}
    if provider == "sglang":
        bootstrap = {
            "bootstrap_host": bracketed(leg.prefill["host"]),
            "bootstrap_port": leg.prefill["bootstrap_port"],
            "bootstrap_room": int.from_bytes(digest[:8]) >> 1,
        }
        return edit(body, bootstrap), {}
    return edit(body, {"request_id": request_id, "disaggregate_info": _disaggregate_info(leg)}), {}


def _read(kind: type[P], told: Mapping[str, object], overrides: Mapping[str, str]) -> P:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    if unknown := sorted(overrides.keys() - fields.keys()):
        raise InvalidRequest(
            f"Unknown --peer key {printable(unknown[0])}. This engine takes {', '.join(fields)}"
        )
    values = {name: value for name, value in {**told, **overrides}.items() if name in fields and value}
    if missing := [name for name, field in fields.items() if field.required and name not in values]:
        flags = " ".join(f"--peer {name}=..." for name in missing)
        raise InvalidRequest(f"The engine does not tell what its peer needs. Give {flags}")
    for name, value in values.items():
        if get_origin(fields[name].type) is list:
            values[name] = str(value).replace(",", " ").split()
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Bad --peer value: {str(error).replace('`$.', '`')}") from None


def _sglang_tags(peer: _Peer, role: Role, info: Mapping[str, object]) -> list[str]:
    transfer = f"{info.get('disaggregation_transfer_backend') or ''}/{info.get('page_size') or ''}"
    here = f"{transfer}@{socket.gethostname()}"
    if role == "decode":  # it is the one that dials
        return [transfer, here]
    return [here if is_loopback(peer.host) else transfer]


def _fastdeploy_tags(peer: _FastDeployPeer, role: Role) -> list[str]:
    """Also fills in what follows from the rest."""
    peer.tp_size = peer.tp_size or len(peer.device_ids)
    peer.transfer_protocol = peer.transfer_protocol or (["ipc", "rdma"] if peer.rdma_ports else ["ipc"])
    # A loopback address means nothing on another machine.
    here = f"@{socket.gethostname()}" if is_loopback(peer.host) else ""
    tags = []
    if "ipc" in peer.transfer_protocol:
        tags.append(f"ipc/{peer.host}/tp{peer.tp_size}{here}")
    if "rdma" in peer.transfer_protocol:
        if not peer.rdma_ports:
            raise InvalidRequest("Transfer by RDMA needs --peer rdma_ports=...")
        sizes = (peer.tp_size, 1) if role == "prefill" else (peer.tp_size,)
        tags += [f"rdma/tp{size}{here}" for size in sizes]
    return tags


def _vllm_prefill(route: str, body: bytes) -> bytes:
    remote = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    changes: dict[str, object] = {
        "stream": False,
        "max_output_tokens" if route == routes.RESPONSES else "max_tokens": 1,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False, **remote},
    }
    if b'"max_completion_tokens"' in body and "max_completion_tokens" in answer.loads_object(body):
        changes["max_completion_tokens"] = 1
    return edit(body, changes, drop=("stream_options", *MINIMUMS))


def _disaggregate_info(leg: Leg) -> dict[str, object]:
    prefill, decode = leg.prefill, leg.decode
    alike = all(prefill[name] == decode[name] for name in ("host", "tp_size"))
    ipc = alike and "ipc" in prefill["transfer_protocol"] and "ipc" in decode["transfer_protocol"]
    return {
        "prefill_ip": prefill["host"],
        "decode_ip": decode["host"],
        "prefill_connector_port": str(prefill["connector_port"]),
        "decode_connector_port": str(decode["connector_port"]),
        "decode_device_ids": decode["device_ids"],
        "decode_rdma_ports": decode["rdma_ports"],
        "transfer_protocol": "ipc" if ipc else "rdma",
        "decode_tp_size": decode["tp_size"],
    }
