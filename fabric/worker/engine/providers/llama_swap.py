"""llama-swap, a proxy that starts the server of whichever model a request names, and stops the others."""

from fabric.protocol.json import Json, as_objects
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.providers.base import ModelInfo, Provider, listed_model


class LlamaSwap(Provider):
    name = owned_by = "llama-swap"
    swaps_models = True
    sends_timings = True  # most of its servers are llama.cpp

    async def models(self, pages: Pages, listed: dict[str, Json]) -> dict[str, ModelInfo]:
        running = as_objects((await pages.document("/running")).get("running"))
        loaded = [server.get("model") for server in running if server.get("state") == "ready"]
        return {name: listed_model(entry, loaded=name in loaded) for name, entry in listed.items()}
