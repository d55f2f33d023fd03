"""The option that `demo` and `up` share."""

from typing import Annotated

import typer

LocalModel = Annotated[
    str | None,
    typer.Option(
        "--model",
        envvar="FABRIC_LOCAL_MODEL",
        metavar="MODEL",
        help="Run this in place of the small model: a Hugging Face repository (owner/name), "
        "a GGUF file, a folder of safetensors (./path), or a name for `ollama pull`.",
    ),
]
