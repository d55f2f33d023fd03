"""`fabric generate`"""

import io
import re
import sys
from typing import Annotated, Any

import typer

from fabric.cli._options import GatewayUrls, RedisUrl
from fabric.core.session import MAX_BODY
from fabric.errors import InvalidRequest
from fabric.sdk.blocking import Client
from fabric.text import printable


def command(
    prompt: Annotated[str, typer.Argument(help="What to ask, or - to read it from stdin.")],
    model: Annotated[
        str | None, typer.Option(envvar="FABRIC_MODEL", help="May be left out when only one is served.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(envvar="FABRIC_MAX_TOKENS", min=1, help="The longest answer.")
    ] = None,
    system: Annotated[str | None, typer.Option(envvar="FABRIC_SYSTEM", help="A system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(envvar="FABRIC_TEMPERATURE", help="0 always takes the likeliest token.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(envvar="FABRIC_TIMEOUT", help="Seconds for it all.  [default: 3600]")
    ] = None,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Stream an answer to stdout."""
    if prompt == "-":
        prompt = _read_stdin()
    if not prompt.strip():
        raise InvalidRequest("The prompt is empty")
    given = {"max_tokens": max_tokens, "temperature": temperature, "timeout": timeout}
    keywords: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    show = _escape_controls if sys.stdout.isatty() else str
    last = "\n"
    with (
        Client(url or redis) as client,
        client.stream(prompt, model=model, system=system, **keywords) as chunks,
    ):
        try:
            for chunk in chunks:
                print(show(chunk.text), end="", flush=True)
                last = chunk.text[-1:] or last
        finally:
            if last != "\n":
                print(flush=True)


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(MAX_BODY + 1)
    if len(data) > MAX_BODY:
        raise InvalidRequest(f"The prompt is over the limit of {MAX_BODY // 2**20} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequest("The prompt on stdin is not UTF-8 text") from None


def _escape_controls(text: str) -> str:
    """A model may repeat whatever it was fed, so its control codes must not reach a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: printable(found[0]), text)
