"""The HTTP server of an example's services. It knows nothing of the fabric."""

import asyncio

from aiohttp import web


def serve(port, routes):
    """Each route has a function from a JSON body to a JSON reply, or to the bytes of a WAV file."""

    async def health(request):
        return web.Response()

    async def answer(request):
        reply = await asyncio.to_thread(routes[request.path], await request.json())
        if isinstance(reply, bytes):
            return web.Response(body=reply, content_type="audio/wav")
        return web.json_response(reply)

    app = web.Application()
    app.add_routes([web.get("/health", health), *(web.post(route, answer) for route in routes)])
    web.run_app(app, host="127.0.0.1", port=port)
