"""Ollama. Its rule that `name` means `name:latest` holds for the whole fabric: see `fleet.find_model`."""

from fabric.protocol import routes
from fabric.protocol.body import edit
from fabric.protocol.json import Json, as_objects, as_string
from fabric.protocol.params import RequestParams, positive
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.providers.base import ModelInfo, Provider


class Ollama(Provider):
    name = "ollama"
    assumed_slots = 1  # OLLAMA_NUM_PARALLEL's default. No route tells its value.
    swaps_models = True
    buffers_tool_calls = True
    extends_prompt = False  # it wraps the prompt in the chat template
    continues_unasked = True
    completes_at_limit = True

    async def recognises(self, pages: Pages, listed: list[Json]) -> bool:
        version = await pages.document("/api/version")
        return "version" in version and "build_date" not in version  # llama-swap has this route too

    async def models(self, pages: Pages, listed: dict[str, Json]) -> dict[str, ModelInfo]:
        on_disk, in_memory = await _by_name(pages, "/api/tags"), await _by_name(pages, "/api/ps")
        return {
            name: ModelInfo(
                weights=as_string(on_disk.get(name, {}).get("digest")),
                context_length=positive(in_memory.get(name, {}).get("context_length")),
                loaded=name in in_memory,
            )
            for name in listed
        }

    async def is_healthy(self, pages: Pages) -> bool:
        return (await pages.get("/api/version")).status == 200

    def request_body(self, route: str, body: bytes) -> bytes:
        """It ignores `max_completion_tokens`."""
        if route != routes.CHAT or b'"max_completion_tokens"' not in body:
            return body
        limit = RequestParams.read(route, body).limit
        return edit(body, {"max_tokens": limit}) if limit else body


async def _by_name(pages: Pages, path: str) -> dict[str, Json]:
    return {
        as_string(model.get("name")): model
        for model in as_objects((await pages.document(path)).get("models"))
    }
