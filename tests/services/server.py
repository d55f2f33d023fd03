"""An HTTP service that is no LLM server: it has only the routes that a test gives it."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Received(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Reply(NamedTuple):
    """`pieces` may be a generator. If that raises ConnectionError, the connection is dropped."""

    pieces: object = ()
    content_type: str | None = None
    status: int = 200
    location: str | None = None


class HttpService:
    """`routes` maps a path to a function from what was received to a Reply, or to a JSON value."""

    def __init__(self, routes):
        self.routes = routes
        self.received = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def posts(self, path):
        return [request for request in self.received if (request.method, request.path) == ("POST", path)]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        service = self.server.service
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        service.received.append(request := Received(self.command, self.path, headers, body))
        reply = service.routes.get(self.path, lambda _: Reply(status=404))(request)
        if not isinstance(reply, Reply):
            reply = Reply([json.dumps(reply).encode()], "application/json")
        self.close_connection = True
        with contextlib.suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in ("Content-Type", reply.content_type), ("Location", reply.location):
                if value:
                    self.send_header(name, value)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            for piece in reply.pieces:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST

    def log_message(self, *_):
        pass
