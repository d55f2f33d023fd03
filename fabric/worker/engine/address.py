"""Where an engine is, and the head of a request to it."""

import ipaddress
import re
import socket
from base64 import b64encode
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, unquote_to_bytes, urlsplit

from fabric.errors import InvalidRequest

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_HOST = re.compile(r"[\w.:%-]+")
_FRAMING = frozenset({"accept-encoding", "connection", "content-length", "content-type", "transfer-encoding"})


class EngineAddress:
    """An engine's URL, and the headers that go with every request. Raises InvalidRequest."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            parts = urlsplit(url.strip())
            port = parts.port
            self.host = (parts.hostname or "").encode("idna").decode()
            self._prefix = _escape(parts.path.rstrip("/").removesuffix("/v1"))
            if parts.scheme not in ("http", "https") or not _HOST.fullmatch(self.host):
                raise ValueError
        except ValueError:
            # The URL is not quoted: there is no telling where the password is in a malformed one.
            raise InvalidRequest("The engine's URL must look like http://HOST:PORT or https://HOST") from None
        if parts.query or parts.fragment:
            raise InvalidRequest("The engine's URL cannot hold ? or #. In a password, write %3F or %23")
        self.has_path = bool(self._prefix)
        self.api_at_path = False
        """Whether the URL's path stands in place of /v1, as OpenVINO's /v3 does, and not before it."""
        self.tls = parts.scheme == "https"
        self.port = port or (443 if self.tls else 80)
        authority = bracketed(self.host) + (f":{port}" if port else "")
        self.url = f"{parts.scheme}://{authority}{self._prefix}"
        """Without credentials."""

        fixed = {"host": ("Host", authority), "accept-encoding": ("Accept-Encoding", "identity")}
        if parts.username is not None:
            secret = b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
            fixed["authorization"] = ("Authorization", f"Basic {secret.decode()}")
        for name, value in headers.items():
            if name.lower() in _FRAMING:
                raise InvalidRequest(f"The header {name} cannot be set: it follows from each request")
            fixed[name.lower()] = (name, value)
        self._taken = _FRAMING | fixed.keys()
        self._headers = b"".join(_line(name, value) for name, value in fixed.values())

    @property
    def name(self) -> str:
        """Tells this engine from the others of a fleet."""
        return f"{socket.gethostname() if is_loopback(self.host) else bracketed(self.host)}:{self.port}"

    def get(self, path: str) -> bytes:
        return _request_line("GET", self._prefix, self._route(path)) + self._headers + b"\r\n"

    def post(self, path: str, body: bytes, content_type: str, headers: Mapping[str, str]) -> bytes:
        """The whole request. A job's own headers never replace the engine's."""
        more = b"".join([_line(*pair) for pair in headers.items() if pair[0].lower() not in self._taken])
        start = _request_line("POST", self._prefix, self._route(path))
        length = b"Content-Length: %d\r\n\r\n" % len(body)
        return b"".join([start, self._headers, more, _content_type(content_type), length, body])

    def _route(self, path: str) -> str:
        return path.removeprefix("/v1") if self.api_at_path and path.startswith("/v1/") else path


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def bracketed(host: str) -> str:
    """The host as it is written before a port."""
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def _escape(path: str) -> str:
    return quote(path, safe="/%:@!$&'()*+,;=?", errors="replace")


@lru_cache(maxsize=256)
def _request_line(method: str, prefix: str, path: str) -> bytes:
    return f"{method} {prefix}/{_escape(path.removeprefix('/'))} HTTP/1.1\r\n".encode()


@lru_cache(maxsize=16)
def _content_type(value: str) -> bytes:
    return _line("Content-Type", value) if value else b""


def _line(name: str, value: str) -> bytes:
    if not _HEADER_NAME.fullmatch(name):
        raise InvalidRequest("A header's name must be one word, as in 'Authorization: Bearer KEY'")
    if _CONTROL.search(value):
        raise InvalidRequest(f"The header {name} holds a line break or another control character")
    return f"{name}: {value.strip()}\r\n".encode()
