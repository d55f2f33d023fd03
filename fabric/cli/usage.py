"""`fabric usage`"""

import sys
from decimal import Decimal
from typing import Annotated, Any, cast, get_args

import typer

from fabric.cli._ask import ask
from fabric.cli._options import AsJson, GatewayUrls, RedisUrl
from fabric.cli._print import note, print_json, print_lines, table
from fabric.cli._when import past
from fabric.core.reports import Grouping, UsageFilter, usage_csv
from fabric.errors import InvalidRequest


def command(
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="tenant|key|model|day", help="One row for each. Repeatable.  [default: tenant]"),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="From this UTC day on, such as 30d or 2026-03-01.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Up to this day, and with it.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Show how many requests and tokens were used."""
    groups = cast(list[Grouping], list(dict.fromkeys(map(str.lower, by or ["tenant"]))))
    if unknown := set(groups) - set(get_args(Grouping)):
        raise InvalidRequest(f"--by takes tenant, key, model or day, not {unknown.pop()!r:.80}.")
    if as_json and as_csv:
        raise InvalidRequest("Give either --json or --csv.")
    first, last = (None if text is None else past(text).date() for text in (since, until))
    if first and last and first > last:
        raise InvalidRequest("--since is after --until.")

    rows = ask(url, redis, lambda admin: admin.usage(UsageFilter(tuple(groups), first, last, tenant)))
    if as_json:
        print_json(rows)
    elif as_csv:
        sys.stdout.write(usage_csv(rows, groups))
    elif rows:
        print_lines(table([{_heading(name): _figure(value) for name, value in row.items()} for row in rows]))
    else:
        note("No job ended in that time." if since or until or tenant else "No job has ended yet.")


def _heading(name: str) -> str:
    return name.removesuffix("_tokens").removesuffix("_requests").upper()


def _figure(value: Any) -> Any:
    return round(Decimal(value), 4) if isinstance(value, float) else value
