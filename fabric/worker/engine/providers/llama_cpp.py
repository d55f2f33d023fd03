"""llama.cpp's llama-server."""

from fabric.protocol.json import Json, as_object, as_string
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

    async def slots(self, pages: Pages) -> object:
        return (await pages.document("/props")).get("total_slots")

    async def models(self, pages: Pages, listed: dict[str, Json]) -> dict[str, ModelInfo]:
        props = await pages.document("/props")
        path = "" if props.get("role") == "router" else as_string(props.get("model_path"))
        return {name: _model(entry, path) for name, entry in listed.items()}


def _model(entry: Json, path: str) -> ModelInfo:
    # In router mode it lists every model on disk, each with a status, and loads whichever a call names.
    loaded = as_object(entry.get("status")).get("value", "loaded") == "loaded"
    return ModelInfo(path, positive(as_object(entry.get("meta")).get("n_ctx")), loaded)
