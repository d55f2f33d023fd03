"""`fabric tenants`"""

import collections
from typing import Annotated

import msgspec
import typer

from fabric.bus.api_keys import ApiKeys
from fabric.cli import _limits as limits
from fabric.cli._ask import ask, operator, steer
from fabric.cli._options import AsJson, RedisUrl
from fabric.cli._print import note, print_json, print_lines, table
from fabric.config import Tenant
from fabric.core.session import Session

command = typer.Typer(help="Set the limits that all of a tenant's keys share.")


@command.command("set")
def set_tenant(
    context: typer.Context,
    name: str,
    weight: Annotated[
        int | None,
        typer.Option(metavar="N", help="Its share of busy workers, from 1 to 1,000.  [default: 1]"),
    ] = None,
    model: limits.Models = None,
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
    """Change the settings that are named. The others stay."""
    changes = limits.given(context, Tenant.__struct_fields__)

    async def change(session: Session) -> None:
        limits.print_changes(await operator(session).update("tenants", name, changes))
        limits.warn_of_unknown(model or (), await session.models() if model else [])

    ask(redis, change)


@command.command("list")
def show(as_json: AsJson = False, redis: RedisUrl = None) -> None:
    """Show each tenant that has limits or keys."""

    async def read(session: Session) -> list[tuple[str, Tenant, list[str]]]:
        tenants, keys = (await session.config()).tenants, collections.defaultdict(list)
        for key in await ApiKeys(session.bus).all():
            keys[key.tenant].append(key.name)
        return [(name, tenants.get(name, Tenant()), keys[name]) for name in sorted({*tenants, *keys})]

    found = ask(redis, read)
    if as_json:
        print_json(
            [{"name": name, **msgspec.structs.asdict(each), "keys": keys} for name, each, keys in found]
        )
    elif found:
        rows = [
            {"TENANT": name, "KEYS": len(keys), "LIMITS": limits.describe(msgspec.to_builtins(each))}
            for name, each, keys in found
        ]
        print_lines(table(rows))
    else:
        note("There are no tenants. Make one with `fabric tenants set NAME`.")


@command.command()
def remove(name: str, redis: RedisUrl = None) -> None:
    """Take away a tenant's limits. Its keys go on working, and its usage stays."""
    limits.print_changes(steer(redis, lambda admin: admin.remove("tenants", name)))
