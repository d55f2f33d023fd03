"""`fabric audit`"""

from typing import Annotated

import typer

from fabric.bus import config_store
from fabric.cli._ask import ask
from fabric.cli._limits import describe_change
from fabric.cli._options import AsJson, GatewayUrls, RedisUrl
from fabric.cli._print import clock, note, print_json, print_lines, table
from fabric.core.admin import AuditFilter


def command(
    limit: Annotated[
        int, typer.Option(min=1, max=config_store.AUDIT_ENTRIES, metavar="N", help="At most this many.")
    ] = 100,
    as_json: AsJson = False,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Show who changed keys, tenants, model names, prices and workers, the latest first."""
    entries = ask(url, redis, lambda admin: admin.audit(AuditFilter(limit)))
    if as_json:
        print_json(entries)
    elif entries:
        rows = [
            {"TIME": clock(e.time), "WHO": e.who, "DID": f"{e.action} {e.kind}", "NAME": e.name}
            | {"CHANGES": describe_change(e)}
            for e in entries
        ]
        print_lines(table(rows))
    else:
        note("Nothing has been changed yet.")
