"""Checks a gateway, as a client would reach it. It sends no key and runs no job."""

from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import aiohttp

from fabric.doctor import Finding
from fabric.errors import InvalidRequest
from fabric.protocol.json import loads_object

_TIMEOUT = 10
_MAX_REPLY = 1 << 20


def base_url(url: str) -> str:
    """Takes the URL with or without the /v1 that clients are given."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in url or parts.query or parts.fragment:
        raise InvalidRequest("Give the gateway as http://HOST:PORT or https://HOST, with no login in it.")
    return url.rstrip("/").removesuffix("/v1")


async def check(url: str) -> AsyncIterator[Finding]:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT)) as http:

        async def get(path: str) -> tuple[int, bytes]:
            async with http.get(url + path, allow_redirects=False) as reply:
                body = b""
                while len(body) < _MAX_REPLY and (data := await reply.content.readany()):
                    body += data
                return reply.status, body

        try:
            status, body = await get("/health")
            if loads_object(body).get("status") != "ok":
                advice = "Check the URL, and that any proxy passes that path on."
                yield Finding("fail", f"{url}/health answers {status}, and not as a gateway does. {advice}")
                return
            yield Finding("ok", f"The gateway at {url} is up.")
            yield _readiness((await get("/ready"))[0])
            if finding := _models(*await get("/v1/models")):
                yield finding
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            why = str(error) or "no reply in time"
            yield Finding(
                "fail", f"{url} cannot be reached ({why}). Start `fabric gateway`, or check the URL."
            )


def _readiness(status: int) -> Finding:
    if status == 200:
        return Finding("ok", "It is ready: its Redis takes writes.")
    advice = "It is draining, or its Redis takes no writes. Run `fabric doctor` with its --redis."
    return Finding("fail", f"/ready answers {status}. {advice}")


def _models(status: int, body: bytes) -> Finding | None:
    if status == 401:
        return Finding("ok", "It asks for an API key.")
    if status == 503:  # /ready has said why
        return None
    if not isinstance(models := loads_object(body).get("data"), list):
        return Finding(
            "fail", f"/v1/models answers {status} with no list. Check any proxy, and the gateway's log."
        )
    if not models:
        return Finding("warn", "It has no models. Start a worker on its Redis, in its namespace.")
    return Finding("ok", f"It serves {len(models)} model(s), and asks for no API key.")
