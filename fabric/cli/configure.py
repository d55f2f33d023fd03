"""`fabric configure`"""

from typing import Annotated, Any

import msgspec
import typer

from fabric.cli._ask import ask
from fabric.cli._options import AsJson, GatewayUrls, RedisUrl
from fabric.cli._print import print_json, print_lines, table
from fabric.core.admin import ShardChoice
from fabric.fleet import Policy, ShardSettings


def _setting(metavar: str, help: str) -> Any:
    """With no `envvar`, the flag reads FABRIC_CONFIGURE_*, so a worker's FABRIC_SHARD has no effect here."""
    return typer.Option(metavar=metavar, help=help)


def command(
    context: typer.Context,
    policy: Annotated[
        Policy | None, _setting("fastest|least-loaded|round-robin", "Which free worker gets a job.")
    ] = None,
    warm_wait: Annotated[float | None, _setting("S", "How long a job may wait for a warm cache.")] = None,
    max_yields: Annotated[int | None, _setting("N", "How often a preemptible job yields.")] = None,
    max_queued: Annotated[int | None, _setting("N", "Waiting jobs in one lane.")] = None,
    max_lanes: Annotated[int | None, _setting("N", "Lanes in one shard.")] = None,
    max_jobs: Annotated[int | None, _setting("N", "Unfinished jobs in one shard.")] = None,
    max_bytes: Annotated[int | None, _setting("N", "Held by one shard's jobs. 0 follows maxmemory.")] = None,
    caller_grace: Annotated[float | None, _setting("S", "For a vanished caller to come back.")] = None,
    model_memory: Annotated[float | None, _setting("S", "How long a model with no worker is known.")] = None,
    history: Annotated[int | None, _setting("N", "How many ended jobs one shard remembers.")] = None,
    min_version: Annotated[int | None, _setting("N", "The oldest script version to accept.")] = None,
    shard: Annotated[int | None, _setting("N", "Only this shard.  [default: all]")] = None,
    as_json: AsJson = False,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Show the placement policy and the limits, or change them."""
    given = {name: context.params[name] for name in ShardSettings.__struct_fields__}
    changes = {name: value for name, value in given.items() if value is not None}

    found = ask(url, redis, lambda admin: admin.configure(ShardChoice(shard), changes))
    shards = [{"shard": each.shard} | msgspec.structs.asdict(each) for each in found]
    if as_json:
        print_json(shards)
    else:
        print_lines(
            table([{k.upper().replace("_", "-"): _plain(v) for k, v in row.items()} for row in shards])
        )


def _plain(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value
