"""vLLM."""

import re
from collections.abc import Mapping
from types import MappingProxyType

from fabric.errors import EngineError
from fabric.fleet import Role
from fabric.protocol import routes
from fabric.protocol.body import edit, has_many_items
from fabric.protocol.json import Json, loads, loads_object
from fabric.protocol.params import MINIMUMS
from fabric.worker.engine.pages import NO_SUCH_ROUTE, Pages
from fabric.worker.engine.pairing import Leg, Pairing, Peer, read_peer
from fabric.worker.engine.providers.base import ModelInfo, Provider, listed_model

_TOKEN_COUNTERS = re.compile(rb"^vllm:(?:prompt|generation)_tokens_total.*", re.MULTILINE)


class Vllm(Provider):
    name = owned_by = "vllm"
    assumed_slots = 64
    extends_prompt = True
    default_completion_limit = 16
    pair_continues_chat = True
    token_id_fields = MappingProxyType({"return_token_ids": True})

    async def slots(self, pages: Pages) -> object:
        match await pages.document("/server_info?config_format=json"):  # served only in development mode
            case {"vllm_config": {"scheduler_config": {"max_num_seqs": slots}}}:
                return slots
        return None

    async def models(self, pages: Pages, listed: dict[str, Json]) -> dict[str, ModelInfo]:
        """An entry with a parent is a LoRA adapter, which is loaded on first use."""
        return {name: listed_model(entry, loaded=not entry.get("parent")) for name, entry in listed.items()}

    async def is_asleep(self, pages: Pages) -> bool | None:
        status, body = await pages.get("/is_sleeping")  # served only in development mode
        return None if status in NO_SUCH_ROUTE else loads_object(body).get("is_sleeping") is True

    async def generates(self, pages: Pages) -> bool:
        """A full engine queues the check's own request, but then its token counters move."""
        before = await _token_counters(pages)
        try:
            status = (await pages.get("/health_generate")).status
        except EngineError:
            status = 503
        return status < 500 or status in NO_SUCH_ROUTE or await _token_counters(pages) != before

    def with_prompt_ids(self, ids: list[int], *, chat: bool) -> Json:
        """The chat field is meant for decode engines. It is silently ignored with media or `echo`."""
        return {"kv_transfer_params": {"prompt_token_ids": ids}} if chat else {"prompt": ids}

    async def pairing(self, pages: Pages, role: Role, overrides: Mapping[str, str]) -> Pairing:
        """With NIXL, any two can pair: the prefill leg's reply says where its KV blocks are."""
        peer = read_peer(Peer, {"host": pages.address.host}, overrides)
        return Pairing.of(self.name, peer, [""], prefill_first=True)

    def leg_request(self, leg: Leg, route: str, body: bytes) -> tuple[bytes, dict[str, str]]:
        if leg.role == "prefill":
            body = _prefill_body(route, body)
        elif leg.handoff:
            body = edit(body, {"kv_transfer_params": loads(leg.handoff)})
        return body, {"X-Request-Id": str(leg.request_id)}


async def _token_counters(pages: Pages) -> list[bytes]:
    try:
        return _TOKEN_COUNTERS.findall((await pages.get("/metrics")).body)
    except EngineError:
        return []


def _prefill_body(route: str, body: bytes) -> bytes:
    remote = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    changes: dict[str, object] = {
        "stream": False,
        "max_output_tokens" if route == routes.RESPONSES else "max_tokens": 1,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False, **remote},
    }
    if b'"max_completion_tokens"' in body and (
        has_many_items(body) or "max_completion_tokens" in loads_object(body)
    ):
        changes["max_completion_tokens"] = 1
    return edit(body, changes, drop=("stream_options", *MINIMUMS))
