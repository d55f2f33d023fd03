"""Any HTTP service that lists no models."""

from fabric.worker.engine.pages import NO_SUCH_ROUTE, Pages
from fabric.worker.engine.providers.base import Provider


class HttpService(Provider):
    name = "http"
    checks_model_name = False
    extends_prompt = False

    async def is_healthy(self, pages: Pages) -> bool:
        status = (await pages.get("/health")).status
        return status < 500 or status in NO_SUCH_ROUTE  # even "no such page" shows that it is up
