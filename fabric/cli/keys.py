"""`fabric keys`"""

from typing import Annotated

import typer

from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.cli._ask import ask
from fabric.cli._options import AsJson, RedisUrl
from fabric.cli._print import note, print_json
from fabric.core.session import Session
from fabric.errors import InvalidRequest
from fabric.fleet import find_model

command = typer.Typer(help="Make, list and revoke the gateway's keys.")


@command.command()
def create(
    name: str,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose jobs these are.  [default: NAME]")
    ] = None,
    default: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION=VALUE", help="A job option for requests that omit it. Repeatable."),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Allow only this model. Repeatable.")
    ] = None,
    max_priority: Annotated[
        int | None, typer.Option(metavar="N", help="The highest priority allowed.")
    ] = None,
    requests_per_minute: Annotated[
        int | None, typer.Option("--requests-per-minute", "--rpm", metavar="N", help="Across all gateways.")
    ] = None,
    max_jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Concurrent jobs, queued or running.")
    ] = None,
    max_bytes: Annotated[
        int | None, typer.Option(metavar="N", help="Held in Redis by its jobs' bodies and results.")
    ] = None,
    max_timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The longest that a job may take.")
    ] = None,
    max_keep: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The longest that a finished job is kept.")
    ] = None,
    redis: RedisUrl = None,
) -> None:
    """Make a key and print it, this once. From then on, every gateway needs a key."""
    key = ApiKey(
        name=name,
        tenant=name if tenant is None else tenant,
        defaults=dict(map(_option, default or ())),
        models=tuple(model or ()),
        max_priority=max_priority,
        requests_per_minute=requests_per_minute,
        max_jobs=max_jobs,
        max_bytes=max_bytes,
        max_timeout=max_timeout,
        max_keep=max_keep,
    )

    async def make(session: Session) -> str:
        served = await session.models() if key.models else []
        secret = await ApiKeys(session.bus).create(key)
        for wanted in key.models:
            if not find_model(wanted, served):
                note(f"Warning: no worker has served {wanted!r} yet. Give each model its own --model.")
        return secret

    typer.echo(ask(redis, make))


@command.command("list")
def show(as_json: AsJson = False, redis: RedisUrl = None) -> None:
    """Show each key's name and settings."""
    found = ask(redis, lambda session: ApiKeys(session.bus).all())
    if as_json:
        print_json(found)
    elif not found:
        note("There are no keys. Make one with `fabric keys create NAME`.")
    else:
        width = max(len(key.name) for key in found)
        typer.echo("\n".join(f"{key.name:{width}}  {_settings(key)}" for key in found))


@command.command()
def revoke(name: str, redis: RedisUrl = None) -> None:
    """Stop a key from working. Its jobs go on: see `fabric jobs cancel --tenant`."""
    ask(redis, lambda session: ApiKeys(session.bus).revoke(name))
    note(f"Revoked {name}.")


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidRequest(f"--default takes OPTION=VALUE, such as timeout=60, not {text!r}")
    return name.strip().lower().replace("-", "_"), value.strip()


def _settings(key: ApiKey) -> str:
    settings = {
        "tenant": key.tenant,
        "models": ",".join(key.models) or None,
        "max-priority": key.max_priority,
        "requests-per-minute": key.requests_per_minute,
        "max-jobs": key.max_jobs,
        "max-bytes": key.max_bytes,
        "max-timeout": key.max_timeout,
        "max-keep": key.max_keep,
        **key.defaults,
    }
    return "  ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
