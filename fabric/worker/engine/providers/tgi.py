"""Hugging Face's Text Generation Inference."""

from fabric.protocol.json import Json
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.providers.base import Provider


class Tgi(Provider):
    name = "tgi"
    health_timeout = 25.0  # after a failure, its health check runs a forward pass
    preloads_models = True
    extends_prompt = True
    continues_unasked = True

    async def recognises(self, pages: Pages, listed: list[Json]) -> bool:
        return "router" in await pages.document("/info")

    async def slots(self, pages: Pages) -> object:
        return (await pages.document("/info")).get("max_concurrent_requests")
