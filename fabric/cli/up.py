import contextlib
from typing import Annotated

import typer

from fabric.cli._local import LocalModel
from fabric.cli._options import RedisUrl
from fabric.cli.gateway import FilesUrl
from fabric.errors import InvalidRequest


def command(
    engines: Annotated[
        list[str] | None,
        typer.Option("--engine", envvar="FABRIC_ENGINE", metavar="URL", help="An LLM server. Repeatable."),
    ] = None,
    capacity: Annotated[
        int | None,
        typer.Option(
            envvar="FABRIC_CAPACITY", min=1, help="Jobs at once on each engine.  [default: its slots]"
        ),
    ] = None,
    model: LocalModel = None,
    host: Annotated[str, typer.Option(envvar="FABRIC_HOST", help="The gateway's address.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="FABRIC_PORT", min=0, max=65535, help="The gateway's port.")
    ] = 8080,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", envvar="FABRIC_NO_AUTH", help="Serve beyond loopback with no keys.")
    ] = False,
    files: FilesUrl = None,
    redis: RedisUrl = None,
) -> None:
    """Run a fabric on this machine: Redis, a worker per engine, and a gateway.

    Starts a Redis if none answers at a loopback address. With no --engine, runs a small model. Prints
    the base URL for OpenAI clients once it is ready.
    """
    from fabric.local import console, up

    if engines and model:
        raise InvalidRequest("--model names a model to run here, so it cannot go with --engine.")
    console.treat_sigterm_as_ctrl_c()
    with contextlib.suppress(KeyboardInterrupt):  # the ordinary way to stop it
        up.run(
            redis or "redis://127.0.0.1:6379",
            engines or [],
            model=model,
            capacity=capacity,
            host=host,
            port=port,
            no_auth=no_auth,
            files=files,
        )
