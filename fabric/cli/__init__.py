"""The `fabric` command. Each module here without a leading underscore is one command.

A module's `command` is a function, or a Typer group of them. Only the one that is run is imported,
and it imports what is slow to load inside that function, so that `--help` is quick too.
"""

import importlib
import io
import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer
from typer.core import TyperGroup, TyperOption

from fabric import tracing
from fabric.cli._options import GatewayUrls, RedisUrl
from fabric.errors import FabricError
from fabric.text import printable


def build(arguments: Sequence[str] = ()) -> typer.Typer:
    """An app with only the command that the arguments name, or with all commands if they name none."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(_root)
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    for name in [name for name in arguments[:1] if name in names] or names:
        command = importlib.import_module(f"{__name__}.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(
                command, name=name, callback=_group, invoke_without_command=True, no_args_is_help=False
            )
        else:
            app.command(name)(command)
    return app


def program(arguments: Sequence[str] = ()) -> TyperGroup:
    """The app as a command that is ready to run, with an environment variable for every flag."""
    root = typer.main.get_group(build(arguments))
    _add_envvars(root, "FABRIC")
    return root


def _add_envvars(group: TyperGroup, prefix: str) -> None:
    """Gives each flag that has no environment variable one of its own, such as FABRIC_DRAIN_WAIT."""
    for name, command in group.commands.items():
        for flag in command.params:
            if isinstance(flag, TyperOption) and not flag.envvar:
                flag.envvar = f"{prefix}_{name}_{flag.opts[0].removeprefix('--')}".replace("-", "_").upper()
        if isinstance(command, TyperGroup):
            _add_envvars(command, f"{prefix}_{name}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        status = program(sys.argv[1:])(prog_name="fabric", standalone_mode=False)
    except FabricError as error:
        _fail(str(error), 1)
    except typer.TyperException as error:
        usage = getattr(error, "ctx", None)
        advice = f" (see `{usage.command_path} --help`)" if usage else ""
        _fail(error.format_message().rstrip(".") + advice, error.exit_code)
    except OSError as error:  # a full disk, say. Typer itself ends quietly on a closed pipe
        _fail(str(error), 1)
    sys.exit(status)


def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Make your LLM servers act as one, on Redis Streams."""
    if version:
        from importlib import metadata

        typer.echo(f"fabric {metadata.version('inference-fabric')}")
        raise typer.Exit
    _group(context, url, redis)
    tracing.start(f"fabric-{context.invoked_subcommand}")


def _group(context: typer.Context, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(2)
    # These were given before the subcommand, whose own flags default to the variables.
    if url:
        os.environ["FABRIC_URL"] = " ".join(url)
    if redis:
        os.environ["FABRIC_REDIS_URL"] = redis


def _without_secrets(message: str) -> str:
    """Masks passwords and bearer tokens, since a usage error quotes the argument that was misplaced."""
    return re.sub(r"(?<=://)\S*(?=@)|(?<=password=)[^\s&]+|(?<=Bearer )(?!KEY\b)\S+", "***", message)


def _fail(message: str, status: int) -> NoReturn:
    typer.echo(f"fabric: {printable(_without_secrets(message))}", err=True)
    sys.exit(status)
