"""PaddlePaddle's FastDeploy."""

import socket
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, field

from fabric.errors import InvalidRequest
from fabric.fleet import Role
from fabric.protocol.body import edit
from fabric.worker.engine.address import is_loopback
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.pairing import Leg, Pairing, Peer, Port, read_peer
from fabric.worker.engine.providers.base import Provider


class _FastDeployPeer(Peer, kw_only=True):
    connector_port: Port
    device_ids: list[str]
    rdma_ports: list[str] = field(default_factory=list)
    transfer_protocol: list[Literal["ipc", "rdma"]] = field(default_factory=list)
    tp_size: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        self.tp_size = self.tp_size or len(self.device_ids)
        self.transfer_protocol = self.transfer_protocol or (["ipc", "rdma"] if self.rdma_ports else ["ipc"])


class FastDeploy(Provider):
    name = owned_by = "fastdeploy"
    preloads_models = True
    abort_reasons = ("recover_stop", "pd_reschedule")
    extends_prompt = True

    async def is_healthy(self, pages: Pages) -> bool:
        return (await pages.get("/health")).status == 200  # 404 is one of its ways to say "unhealthy"

    async def pairing(self, pages: Pages, role: Role, overrides: Mapping[str, str]) -> Pairing:
        """It tells its ports and devices only to its own router, so they come from `--peer`."""
        peer = read_peer(_FastDeployPeer, {"host": pages.address.host}, overrides)
        return Pairing.of(self.name, peer, _tags(peer, role))

    def leg_request(self, leg: Leg, route: str, body: bytes) -> tuple[bytes, dict[str, str]]:
        handshake = {"request_id": str(leg.request_id), "disaggregate_info": _disaggregate_info(leg)}
        return edit(body, handshake), {}


def _tags(peer: _FastDeployPeer, role: Role) -> list[str]:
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
