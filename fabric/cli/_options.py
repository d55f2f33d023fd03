"""Options that several commands share."""

import os
from typing import Annotated

import typer


def _outrank_url_variable(context: typer.Context, redis: str | None) -> str | None:
    """A --redis on the command line wins over FABRIC_URL, which wins over FABRIC_REDIS_URL."""
    if (source := context.get_parameter_source("redis")) and source.name == "COMMANDLINE":
        os.environ.pop("FABRIC_URL", None)
    return redis


def headers_by_line(context: typer.Context, headers: list[str] | None) -> list[str] | None:
    """FABRIC_HEADER has a header on each line. Other variables are split at spaces, which a header holds."""
    if (source := context.get_parameter_source("header")) and source.name == "ENVIRONMENT":
        return [line for line in os.environ["FABRIC_HEADER"].splitlines() if line.strip()]
    return headers


RedisUrl = Annotated[
    str | None,
    typer.Option(
        "--redis",
        envvar="FABRIC_REDIS_URL",
        metavar="URL",
        help="Where Redis is.  [default: redis://127.0.0.1:6379]",
        callback=_outrank_url_variable,
        is_eager=True,
    ),
]
GatewayUrls = Annotated[
    list[str] | None,
    typer.Option(
        "--url",
        envvar="FABRIC_URL",
        metavar="URL",
        help="A gateway to use in place of Redis, with the key in FABRIC_API_KEY. Repeatable.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", envvar="FABRIC_JSON", help="Print JSON.")]
JsonLogs = Annotated[bool, typer.Option("--json-logs", envvar="FABRIC_JSON_LOGS", help="Log JSON lines.")]
