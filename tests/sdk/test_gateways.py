"""The HTTP client under the SDK and the commands."""

import asyncio
import contextlib
import traceback

import pytest
from aiohttp import web

import fabric
from fabric.sdk.gateways import Gateways, segment
from fabric.sdk.urls import gateway_urls
from tests.support.ports import free_port

KEY = "fk-secret"


@contextlib.asynccontextmanager
async def server(answer):
    """Its URL, and the requests that it has had."""
    seen = []

    async def handle(request):
        seen.append(request)
        return await answer(request)

    runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.01)
    await runner.setup()
    port = free_port()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{port}", seen
    finally:
        await runner.cleanup()


async def count(request):
    return web.json_response({"bytes": sum([len(part) async for part in request.content.iter_any()])})


async def hang_up(request):
    request.transport.abort()
    return web.Response()


async def freeze(request):
    await asyncio.Event().wait()


async def shut_down(request):
    return web.json_response({"error": {"message": "Stopping", "code": "shutting_down"}}, status=503)


async def bad_gateway(request):
    return web.Response(status=502, text="<html>")


def test_urls_are_read_as_people_type_them():
    assert gateway_urls(" HTTP://a:1/v1/, https://b/llm/v1,") == ["http://a:1", "https://b/llm"]
    assert gateway_urls(["http://a/", "http://[::1]:8", "http://a"]) == ["http://a", "http://[::1]:8"]


@pytest.mark.parametrize(
    "url",
    [
        "",
        [],
        [3],
        "a:80",
        "redis://:secret@a",
        "http://",
        "http://a:x",
        "http://u:secret@a",
        "http://a?secret",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(fabric.InvalidRequest, match="URL") as caught:
        Gateways(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "answer, received", [(hang_up, True), (freeze, True), (bad_gateway, True), (shut_down, False)]
)
async def test_a_post_is_repeated_only_if_that_is_safe(answer, received):
    body = b"x" * 300_000
    async with server(answer) as (first, _), server(count) as (second, seen):
        options = {"body": body, "timeout": 0.2 if answer is freeze else 30}
        async with Gateways([f"http://127.0.0.1:{free_port()}", first, second]) as gateways:
            if received:
                with pytest.raises(fabric.BusUnavailable, match=first):
                    await gateways.call("POST", "/v1/x", **options)
                assert not seen
            assert await gateways.call("POST", "/v1/x", body=body) == {"bytes": len(body)}
        if answer is not freeze:
            async with Gateways([first, second]) as gateways:
                assert await gateways.call("POST", "/v1/x", repeatable=True, **options) == {
                    "bytes": len(body)
                }


async def test_a_streamed_body_is_made_anew_for_each_gateway():
    async def parts():
        yield b"one"
        yield b"two"

    async with (
        server(shut_down) as (first, _),
        server(count) as (second, seen),
        Gateways(f"{first},{second}/llm/v1", KEY) as gateways,
    ):
        query = {"by": ["a", "b c"], "since": None}
        reply = await gateways.call("POST", f"/v1/{segment('a/b?')}", body=parts, query=query)
    assert reply == {"bytes": 6}
    assert seen[0].raw_path == "/llm/v1/a%2Fb%3F?by=a&by=b+c"
    assert seen[0].headers["Authorization"] == f"Bearer {KEY}"


async def test_the_key_is_neither_shown_nor_sent_after_a_redirect(monkeypatch):
    monkeypatch.setenv("FABRIC_API_KEY", f"{KEY}\r\n")
    async with server(count) as (elsewhere, seen_elsewhere):

        async def redirect(request):
            return web.Response(status=307, headers={"Location": elsewhere})

        async with server(redirect) as (url, seen), Gateways(url) as gateways:
            with pytest.raises(fabric.BusUnavailable, match="redirects") as caught:
                await gateways.call("GET", "/v1/models")
    assert seen[0].headers["Authorization"] == f"Bearer {KEY}"
    assert not seen_elsewhere
    assert KEY not in repr(gateways) + "".join(traceback.format_exception(caught.value))


async def test_a_gateways_errors_are_those_of_the_sdk(rig):
    gateway = rig.gateway()
    async with Gateways(gateway.url) as gateways:
        assert (await gateways.call("GET", "/v1/models"))["data"] == []
        with pytest.raises(fabric.UnknownModel, match="No worker serves 'x'"):
            await gateways.call("POST", "/v1/chat/completions", json={"model": "x"})
        with pytest.raises(fabric.JobNotFound):
            await gateways.call("GET", "/v1/jobs/x")
        with pytest.raises(fabric.InvalidRequest) as caught:
            await gateways.call("GET", "/nothing")
        assert caught.value.code == "unknown_route"
        gateway.kill()
        with pytest.raises(fabric.BusUnavailable, match=gateway.url):
            await gateways.call("GET", "/v1/models")
