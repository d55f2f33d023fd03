"""`fabric tenants`"""

from typing import Annotated, Any

import msgspec
import typer

from fabric.cli import _limits as limits
from fabric.cli._ask import ask
from fabric.cli._options import AsJson, GatewayUrls, RedisUrl
from fabric.cli._print import note, print_json, print_lines, table
from fabric.config import Tenant
from fabric.core.admin import Admin, TenantInfo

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
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Change the settings that are named. The others stay."""
    changes = limits.given(context, Tenant.__struct_fields__)

    async def change(admin: Admin) -> None:
        limits.print_changes(await admin.update_tenant(name, changes))
        limits.warn_of_unknown(model or (), await admin.models() if model else [])

    ask(url, redis, change)


@command.command("list")
def show(as_json: AsJson = False, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Show each tenant that has limits or keys."""
    found = ask(url, redis, lambda admin: admin.tenants())
    if as_json:
        print_json(found)
    elif found:
        rows = [
            {"TENANT": each.name, "KEYS": len(each.keys), "LIMITS": limits.describe(_limits(each))}
            for each in found
        ]
        print_lines(table(rows))
    else:
        note("There are no tenants. Make one with `fabric tenants set NAME`.")


@command.command()
def remove(name: str, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Take away a tenant's limits. Its keys go on working, and its usage stays."""
    limits.print_changes(ask(url, redis, lambda admin: admin.remove_tenant(name)))


def _limits(tenant: TenantInfo) -> dict[str, Any]:
    """Those that are set."""
    return dict(
        msgspec.to_builtins(Tenant(**{name: getattr(tenant, name) for name in Tenant.__struct_fields__}))
    )
