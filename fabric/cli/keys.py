"""`fabric keys`"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import typer

from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.cli import _limits as limits
from fabric.cli._ask import ask, operator, steer
from fabric.cli._options import AsJson, RedisUrl
from fabric.cli._print import note, print_json
from fabric.cli._when import future
from fabric.config import Limits, parse
from fabric.core.session import Session
from fabric.errors import InvalidRequest

command = typer.Typer(help="Make, change, rotate, list and revoke the gateway's keys.")

_SETTINGS = ("tenant", *Limits.__struct_fields__, "defaults", "requires", "admin", "expires")
_LONGEST_OVERLAP = 365 * 86_400

Defaults = Annotated[
    list[str] | None,
    typer.Option(metavar="OPTION=VALUE", help="A job option for requests that omit it. Repeatable."),
]
Requires = Annotated[
    list[str] | None, typer.Option(metavar="X", help="A capability that all its jobs need. Repeatable.")
]
Expires = Annotated[
    str | None, typer.Option(metavar="WHEN", help="When it stops, such as 90d or 2027-01-31.")
]
Admin = Annotated[bool | None, typer.Option("--admin/--no-admin", help="Whether it may steer the fleet.")]


@command.command()
def create(
    context: typer.Context,
    name: str,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose jobs these are.  [default: NAME]")
    ] = None,
    default: Defaults = None,
    model: limits.Models = None,
    requires: Requires = None,
    expires: Expires = None,
    admin: Admin = None,
    max_priority: limits.MaxPriority = None,
    requests_per_minute: limits.RequestsPerMinute = None,
    tokens_per_minute: limits.TokensPerMinute = None,
    tokens_per_day: limits.TokensPerDay = None,
    tokens_per_month: limits.TokensPerMonth = None,
    max_jobs: limits.MaxJobs = None,
    max_bytes: limits.MaxBytes = None,
    max_timeout: limits.MaxTimeout = None,
    max_keep: limits.MaxKeep = None,
    redis: RedisUrl = None,
) -> None:
    """Make a key and print it, this once. From then on, every gateway needs a key."""
    key = parse(ApiKey, {"name": name, "tenant": name} | _given(context), f"the key {name!r:.80}")

    async def make(session: Session) -> str:
        await _warn(session, key.models, tenant)
        return await operator(session).create_key(key)

    typer.echo(ask(redis, make))


@command.command()
def update(
    context: typer.Context,
    name: str,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Whose jobs these are.")] = None,
    default: Defaults = None,
    model: limits.Models = None,
    requires: Requires = None,
    expires: Expires = None,
    admin: Admin = None,
    max_priority: limits.MaxPriority = None,
    requests_per_minute: limits.RequestsPerMinute = None,
    tokens_per_minute: limits.TokensPerMinute = None,
    tokens_per_day: limits.TokensPerDay = None,
    tokens_per_month: limits.TokensPerMonth = None,
    max_jobs: limits.MaxJobs = None,
    max_bytes: limits.MaxBytes = None,
    max_timeout: limits.MaxTimeout = None,
    max_keep: limits.MaxKeep = None,
    unset: limits.Unset = None,
    redis: RedisUrl = None,
) -> None:
    """Change the settings that are named. The secret and the other settings stay."""
    changes = _given(context)

    async def change(session: Session) -> None:
        limits.print_changes(await operator(session).update_key(name, changes))
        await _warn(session, model or (), tenant)

    ask(redis, change)


@command.command()
def rotate(
    name: str,
    overlap: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long the old secret still works.")
    ] = 0,
    redis: RedisUrl = None,
) -> None:
    """Give a key a new secret and print it, this once. Its settings, usage and budgets stay."""
    if not 0 <= overlap <= _LONGEST_OVERLAP:
        raise InvalidRequest(f"--overlap must be from 0 to {_LONGEST_OVERLAP:,} seconds.")
    typer.echo(steer(redis, lambda admin: admin.rotate_key(name, overlap)))


@command.command("list")
def show(as_json: AsJson = False, redis: RedisUrl = None) -> None:
    """Show each key's name and settings, and when it was last used."""
    table = ask(redis, lambda session: ApiKeys(session.bus).table())
    keys = sorted(table.keys.values(), key=lambda key: key.name)
    if as_json:
        print_json([msgspec.to_builtins(key) | {"last_used": table.last_used.get(key.name)} for key in keys])
    elif not keys:
        note("There are no keys. Make one with `fabric keys create NAME`.")
    else:
        width = max(len(key.name) for key in keys)
        for key in keys:
            settings = {name: getattr(key, name) for name in _SETTINGS if name != "defaults"} | key.defaults
            settings["last_used"] = table.last_used.get(key.name, "never")
            typer.echo(f"{key.name:{width}}  {limits.describe(settings)}")


@command.command()
def revoke(name: str, redis: RedisUrl = None) -> None:
    """Stop a key from working. Its jobs go on: see `fabric jobs cancel --tenant`."""
    steer(redis, lambda admin: admin.revoke_key(name))
    note(f"Revoked {name}.")


async def _warn(session: Session, models: Sequence[str], tenant: str | None) -> None:
    """Of what may be a typing error."""
    limits.warn_of_unknown(models, await session.models() if models else [])
    if tenant and (tenants := (await session.config()).tenants) and tenant not in tenants:
        note(f"Warning: unlike others, the tenant {tenant!r} has no limits. See `fabric tenants list`.")


def _given(context: typer.Context) -> dict[str, Any]:
    settings = limits.given(context, _SETTINGS)
    if settings.get("defaults"):
        settings["defaults"] = dict(map(_option, settings["defaults"]))
    if settings.get("requires"):  # commas part them, as in the header
        settings["requires"] = [name.strip() for each in settings["requires"] for name in each.split(",")]
    if settings.get("expires") is not None:
        settings["expires"] = future(settings["expires"]).timestamp()
    return settings


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidRequest(f"--default takes OPTION=VALUE, such as timeout=60, not {text!r}")
    return name.strip().lower().replace("-", "_"), value.strip()
