"""llama.cpp's llama-server."""

from fabric.protocol.json import Json, as_object, as_string, loads_object
from fabric.protocol.params import positive
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.providers.base import ModelInfo, Provider


class LlamaCpp(Provider):
    name = "llama.cpp"
    owned_by = "llamacpp"
    checks_model_name = False
    extends_prompt = True
    continues_unasked = True
    completes_at_limit = True
    schema_needs_chat = True
    sends_timings = True

    async def slots(self, pages: Pages) -> object:
        return (await _props(pages)).get("total_slots")

    async def models(self, pages: Pages, listed: dict[str, Json]) -> dict[str, ModelInfo]:
        path = as_string((await _props(pages)).get("model_path"))
        return {name: ModelInfo(path, _context_length(entry), loaded=True) for name, entry in listed.items()}


class LlamaCppRouter(LlamaCpp):
    """In router mode it lists every model on disk, each with a status, and loads whichever a call names."""

    swaps_models = True

    async def recognises(self, pages: Pages, listed: list[Json]) -> bool:
        if not await super().recognises(pages, listed):
            return False
        has_status = any("status" in entry for entry in listed)
        return has_status or (await _props(pages)).get("role") == "router"

    async def models(self, pages: Pages, listed: dict[str, Json]) -> dict[str, ModelInfo]:
        return {
            name: ModelInfo(
                "", _context_length(entry), as_object(entry.get("status")).get("value") == "loaded"
            )
            for name, entry in listed.items()
        }


async def _props(pages: Pages) -> Json:
    """/v1/models needs no key, so a wrong one shows first here. A 401 in another shape is a proxy's."""
    status, body = await pages.get("/props")
    document = loads_object(body)
    if as_object(document.get("error")).get("type") == "authentication_error":
        raise pages.refused(status)
    return document if status == 200 else {}


def _context_length(entry: Json) -> int | None:
    return positive(as_object(entry.get("meta")).get("n_ctx"))
