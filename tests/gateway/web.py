"""A plain HTTP client, which shows exactly what the gateway sent, and things to send through it."""

import http.client
import json
import re
import socket

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import PATIENCE

CHAT = "/v1/chat/completions"
SSE = "text/event-stream"
DONE = b"data: [DONE]\n\n"
DETACH = {"X-Fabric-Detach": "true"}
ASYNC = {"Prefer": "respond-async"}
ONCE = {"X-Fabric-Max-Attempts": "1"}


def chat(prompt="hi", **more):
    return {"model": "m", "messages": [{"role": "user", "content": prompt}], **more}


def streamed(tokens=8, **more):
    return chat(stream=True, max_tokens=tokens, **more)


def data(value):
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False).encode()


def delta(finish=None, index=0, beside=None, **fields):
    choice = {"index": index, "delta": fields, "finish_reason": finish}
    return data({"id": "c1", "object": "chat.completion.chunk", "choices": [choice], **(beside or {})})


def typed(kind, **fields):
    """An event of a Responses or an Anthropic-style stream."""
    return b"event: %b\n" % kind.encode() + data({"type": kind, **fields})


def form(boundary="xYz", **fields):
    """A multipart body, and its header."""
    part = b'--%b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    body = b"".join(part % (boundary.encode(), name.encode(), value) for name, value in fields.items())
    return body + f"--{boundary}--\r\n".encode(), {
        "Content-Type": f"multipart/form-data; boundary={boundary}"
    }


class Event:
    def __init__(self, raw):
        lines = [line.decode().partition(":") for line in raw.splitlines()]
        values = {name: [v.removeprefix(" ") for n, _, v in lines if n == name] for name, _, _ in lines}
        self.data = "\n".join(values["data"]) if "data" in values else None
        self.id, self.name = values.get("id", [None])[-1], values.get("event", [None])[-1]

    @property
    def json(self):
        return json.loads(self.data)

    def __repr__(self):
        return f"Event({self.id}, {self.name}, {self.data!r:.300})"


def events(body):
    """The whole events that have data."""
    *blocks, _ = re.split(rb"\r?\n\r?\n", body)
    return [event for event in map(Event, blocks) if event.data is not None]


def payloads(events):
    return [(event.name, event.data) for event in events]


def text(events):
    choices = (c for event in events if event.data != "[DONE]" for c in event.json.get("choices", ()))
    return "".join(choice["delta"].get("content") or "" for choice in choices)


class Call:
    """A request that has been sent. Its reply is read as far as the test asks."""

    def __init__(self, connection, method, path, body, headers):
        self.connection = connection
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"} | headers
        connection.request(method, path, body, headers)
        self._response = self._body = None

    @property
    def response(self):
        self._response = self._response or self.connection.getresponse()
        return self._response

    @property
    def status(self):
        return self.response.status

    @property
    def headers(self):
        return self.response.headers

    @property
    def job(self):
        return self.headers["X-Fabric-Job-Id"]

    @property
    def body(self):
        """All that has not been read yet."""
        if self._body is None:
            self._body = self.response.read()
        return self._body

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return events(self.body)

    @property
    def problem(self):
        """The status and the code of one of the gateway's own errors, which has OpenAI's shape."""
        assert self.headers["Content-Type"] == "application/json"
        assert self.json.get("error", {}).keys() == {"message", "type", "param", "code"}, self.body
        return self.status, self.json["error"]["code"]

    def line(self):
        line = self.response.readline()
        assert line, "the reply has ended"
        return line

    def take(self, count):
        """The next events."""
        raw = b""
        while len(events(raw)) < count:
            raw += self.line()
        return events(raw)

    def close(self):
        if self._response:
            self._response.close()
        self.connection.close()


class Web:
    """Calls one port on this machine, with a connection for each call."""

    def __init__(self, rig, port, headers=None):
        self._rig, self.port, self._headers = rig, port, headers or {}
        self.url = f"http://127.0.0.1:{port}"

    def with_key(self, key):
        return Web(self._rig, self.port, {"Authorization": f"Bearer {key}"})

    def openai(self, key="-"):
        return self._rig.own(openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0))

    def start(self, body, headers=None, *, path=CHAT, method="POST", on=None):
        """Sends a request and does not wait. `on` is an earlier call, whose connection it uses."""
        if on:
            assert on.connection.sock, "the gateway has closed the connection"
        connection = (
            on.connection if on else http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        )
        return self._rig.own(Call(connection, method, path, body, self._headers | (headers or {})))

    def post(self, body, headers=None, **options):
        call = self.start(body, headers, **options)
        assert call.body is not None
        return call

    def get(self, url, headers=None, **options):
        """Asks this port for the URL's path, whichever host it names."""
        path = re.sub(r"^https?://[^/]+", "", url)
        return self.post(None, headers, path=path, method="GET", **options)

    def delete(self, path):
        return self.post(None, path=path, method="DELETE")

    def follow(self, job, after=None):
        headers = {"Last-Event-ID": after} if after else {}
        return self.start(None, headers, path=f"/v1/jobs/{job}/stream", method="GET")

    def state(self, job):
        return self.get(f"/v1/jobs/{job}").json["state"]

    def raw(self, request):
        """Sends exactly these bytes, and returns the socket."""
        connection = self._rig.own(socket.create_connection(("127.0.0.1", self.port), PATIENCE))
        connection.sendall(request)
        return connection

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())


def reply_on(connection):
    """The status and body of the next reply on a raw socket."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()
