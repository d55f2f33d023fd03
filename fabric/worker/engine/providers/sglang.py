"""SGLang."""

import socket
from collections.abc import Mapping

from msgspec.structs import replace

from fabric.errors import InvalidRequest
from fabric.fleet import Role
from fabric.protocol.body import edit
from fabric.protocol.json import Json, as_objects, as_string
from fabric.protocol.params import positive
from fabric.text import printable
from fabric.worker.engine.address import bracketed, is_loopback
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.pairing import Leg, Pairing, Peer, Port, read_peer
from fabric.worker.engine.providers.base import ModelInfo, Provider, listed_model

_SERVER_INFO = ("/server_info", "/get_server_info")  # the second is its name in older releases


class _SGLangPeer(Peer, kw_only=True):
    bootstrap_port: Port = 8998


class SGLang(Provider):
    name = owned_by = "sglang"
    health_timeout = 25.0  # its health check generates a token, and gives up after 20 s
    extends_prompt = True
    default_completion_limit = 16
    final_assistant_role = "user"
    appends_prefix_raw = True
    pair_continues_chat = True

    async def slots(self, pages: Pages) -> object:
        info = await pages.document(*_SERVER_INFO)
        ranks = as_objects(info.get("internal_states"))
        each = (positive(rank.get("effective_max_running_requests_per_dp")) for rank in ranks)
        return sum(filter(None, each)) or info.get("max_running_requests")

    async def models(self, pages: Pages, listed: dict[str, Json]) -> dict[str, ModelInfo]:
        """The base model's `root` is only its served name. An entry with a parent is a LoRA adapter."""
        info = await pages.document("/model_info", "/get_model_info")
        weights, version = as_string(info.get("model_path")), info.get("weight_version")
        if version not in (None, "default"):  # they were replaced while it ran
            weights += f"@{version}"
        return {
            name: _adapter(name, entry)
            if entry.get("parent")
            else replace(listed_model(entry, loaded=True), weights=weights)
            for name, entry in listed.items()
        }

    async def pairing(self, pages: Pages, role: Role, overrides: Mapping[str, str]) -> Pairing:
        info = await pages.document(*_SERVER_INFO)
        if (mode := info.get("disaggregation_mode", role)) != role:
            raise InvalidRequest(
                f"--role is {role}, but SGLang's --disaggregation-mode is {printable(str(mode))}"
            )
        told = {"host": pages.address.host, "bootstrap_port": info.get("disaggregation_bootstrap_port")}
        peer = read_peer(_SGLangPeer, told, overrides)
        anywhere = f"{info.get('disaggregation_transfer_backend') or ''}/{info.get('page_size') or ''}"
        here = f"{anywhere}@{socket.gethostname()}"
        # Decode connects to prefill, so only a prefill engine on loopback is confined to its machine.
        tags = [anywhere, here] if role == "decode" else [here if is_loopback(peer.host) else anywhere]
        return Pairing.of(self.name, peer, tags)

    def leg_request(self, leg: Leg, route: str, body: bytes) -> tuple[bytes, dict[str, str]]:
        bootstrap = {
            "bootstrap_host": bracketed(leg.prefill["host"]),
            "bootstrap_port": leg.prefill["bootstrap_port"],
            "bootstrap_room": int.from_bytes(leg.digest[:8]) >> 1,
        }
        return edit(body, bootstrap), {}


def _adapter(name: str, entry: Json) -> ModelInfo:
    """It is listed by its bare name, for which the base model would answer."""
    return replace(listed_model(entry, loaded=False), request_name=f"{entry['parent']}:{name}")
