"""The `fabric` command. Each module here without a leading underscore is one command.

A module's `command` is a function, or a Typer group of them. It imports what is slow to load inside
that function, so that no command waits for another's dependencies.
"""

import importlib
import pkgutil
import sys

import typer

from fabric.errors import FabricError
from fabric.text import printable


def build() -> typer.Typer:
    app = typer.Typer(
        help="Make your LLM servers act as one, on Redis Streams.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            command = importlib.import_module(f"{__name__}.{module.name}").command
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=module.name)
            else:
                app.command(module.name)(command)
    return app


def main() -> None:
    try:
        build()(prog_name="fabric")
    except FabricError as error:
        sys.exit(f"fabric: {printable(str(error))}")
