"""Requests to llama.cpp b9222 and Ollama 0.24.0 running SmolLM2-135M-Instruct, and the replies they gave.

Those of vLLM 0.35.0 are from the tests' own CPU build, with the model following a script.

ENGINE/NAME.request.json has the method, path and body. ENGINE/NAME.response.txt has the status, the
content type, a blank line, and the reply's body byte for byte.
"""

import json
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Capture:
    engine: str
    name: str
    method: str
    route: str
    request: dict | None
    status: int
    content_type: str
    body: bytes
    cut: bool
    """Whether the connection broke after `body`, because the engine was killed."""

    def __str__(self):
        return f"{self.engine}/{self.name}"

    @property
    def streamed(self):
        return bool(self.request and self.request.get("stream"))


def load(name):
    """One capture, named as in `load("ollama/chat_stream")`."""
    asked = json.loads((_HERE / f"{name}.request.json").read_bytes())
    status, content_type, _, body = (_HERE / f"{name}.response.txt").read_bytes().split(b"\n", 3)
    return Capture(
        *name.split("/"),
        method=asked["method"],
        route=asked["path"],
        request=asked["body"],
        status=int(status.removeprefix(b"HTTP ")),
        content_type=content_type.decode().removeprefix("Content-Type: "),
        body=body,
        cut="incomplete" in asked.get("client_saw", ""),
    )


def every(method="POST"):
    """All the captures of requests with this method."""
    names = (f"{path.parent.name}/{path.name.split('.')[0]}" for path in _HERE.glob("*/*.request.json"))
    return [capture for capture in map(load, sorted(names)) if capture.method == method]
