"""Options that several commands share."""

from typing import Annotated

import typer

RedisUrl = Annotated[
    str | None,
    typer.Option(
        "--redis",
        envvar="FABRIC_REDIS_URL",
        metavar="URL",
        help="Where Redis is.  [default: redis://127.0.0.1:6379]",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", envvar="FABRIC_JSON", help="Print JSON.")]
JsonLogs = Annotated[bool, typer.Option("--json-logs", envvar="FABRIC_JSON_LOGS", help="Log JSON lines.")]
