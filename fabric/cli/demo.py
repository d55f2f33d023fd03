from typing import Annotated

import typer

from fabric.cli._local import LocalModel


def command(
    prompt: Annotated[str, typer.Argument(help="What to ask.")] = "In one paragraph, why is the sky blue?",
    model: LocalModel = None,
    max_tokens: Annotated[
        int, typer.Option(envvar="FABRIC_MAX_TOKENS", min=1, help="The answer's limit.")
    ] = 300,
    redis: Annotated[
        str | None,
        typer.Option(envvar="FABRIC_REDIS_URL", metavar="URL", help="Not used: the demo runs its own."),
    ] = None,
) -> None:
    """Stream a real model's answer, and kill its worker halfway.

    Starts a private Valkey, Ollama and two workers, and stops them afterwards. What is not on PATH is
    fetched into your cache the first time.
    """
    from fabric.local import console, demo

    console.treat_sigterm_as_ctrl_c()
    demo.run(prompt, model=model, max_tokens=max_tokens)
