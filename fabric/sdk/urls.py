"""Gateways' URLs, as people type them."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from fabric.errors import InvalidRequest


def gateway_urls(urls: str | Iterable[str]) -> list[str]:
    """Each gateway's root, from a list or from text with commas. A closing /v1 is dropped."""
    texts = [urls] if isinstance(urls, str) else list(urls)
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest("A gateway's URL must be a string")
    roots = [_root(url.strip()) for text in texts for url in text.split(",") if url.strip()]
    if not roots:
        raise InvalidRequest("Give at least one gateway's URL, such as https://gateway.example.com")
    return list(dict.fromkeys(roots))


def _root(url: str) -> str:
    """No message quotes the URL, since a mistaken one may hold a password."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not (valid and url.isprintable() and " " not in url):
        raise InvalidRequest("A gateway's URL is like http://HOST:PORT or https://HOST")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidRequest("A gateway's URL has no user, password or query. Put the key in FABRIC_API_KEY")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
