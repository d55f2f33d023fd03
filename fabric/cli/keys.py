"""`fabric keys`"""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fabric.cli import _limits as limits
from fabric.cli._ask import ask
from fabric.cli._options import AsJson, GatewayUrls, RedisUrl
from fabric.cli._print import note, print_json
from fabric.cli._when import future
from fabric.config import Limits
from fabric.core.admin import Admin, Rotation
from fabric.errors import InvalidRequest

command = typer.Typer(help="Make, change, rotate, list and revoke the gateway's keys.")

_SETTINGS = ("tenant", *Limits.__struct_fields__, "defaults", "requires", "admin", "expires")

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
IsAdmin = Annotated[bool | None, typer.Option("--admin/--no-admin", help="Whether it may steer the fleet.")]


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
    admin: IsAdmin = None,
    max_priority: limits.MaxPriority = None,
    requests_per_minute: limits.RequestsPerMinute = None,
    tokens_per_minute: limits.TokensPerMinute = None,
    tokens_per_day: limits.TokensPerDay = None,
    tokens_per_month: limits.TokensPerMonth = None,
    max_jobs: limits.MaxJobs = None,
    max_bytes: limits.MaxBytes = None,
    max_timeout: limits.MaxTimeout = None,
    max_keep: limits.MaxKeep = None,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Make a key and print it, this once. From then on, every gateway needs a key."""
    settings = {"name": name} | _given(context)

    async def make(admin: Admin) -> str:
        await _warn(admin, model or (), tenant)
        return (await admin.create_key(settings)).secret

    typer.echo(ask(url, redis, make))


@command.command()
def update(
    context: typer.Context,
    name: str,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Whose jobs these are.")] = None,
    default: Defaults = None,
    model: limits.Models = None,
    requires: Requires = None,
    expires: Expires = None,
    admin: IsAdmin = None,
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
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Change the settings that are named. The secret and the other settings stay."""
    changes = _given(context)

    async def change(admin: Admin) -> None:
        limits.print_changes(await admin.update_key(name, changes))
        await _warn(admin, model or (), tenant)

    ask(url, redis, change)


@command.command()
def rotate(
    name: str,
    overlap: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long the old secret still works.")
    ] = 0,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Give a key a new secret and print it, this once. Its settings, usage and budgets stay."""
    typer.echo(ask(url, redis, lambda admin: admin.rotate_key(name, Rotation(overlap))).secret)


@command.command("list")
def show(as_json: AsJson = False, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Show each key's name and settings, and when it was last used."""
    keys = ask(url, redis, lambda admin: admin.keys())
    if as_json:
        print_json(keys)
    elif not keys:
        note("There are no keys. Make one with `fabric keys create NAME`.")
    else:
        width = max(len(key.name) for key in keys)
        for key in keys:
            settings = {name: getattr(key, name) for name in _SETTINGS if name != "defaults"} | key.defaults
            settings["last_used"] = key.last_used or "never"
            typer.echo(f"{key.name:{width}}  {limits.describe(settings)}")


@command.command()
def revoke(name: str, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Stop a key from working. Its batches fail. Its other jobs go on: see `fabric jobs cancel --tenant`."""
    ask(url, redis, lambda admin: admin.revoke_key(name))
    note(f"Revoked {name}.")


async def _warn(admin: Admin, models: Sequence[str], tenant: str | None) -> None:
    """Of what may be a typing error."""
    limits.warn_of_unknown(models, await admin.models() if models else [])
    if tenant and (tenants := (await admin.config()).tenants) and tenant not in tenants:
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
