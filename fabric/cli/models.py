"""`fabric models`"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import typer

from fabric.cli._ask import ask
from fabric.cli._limits import describe, print_changes, warn_of_unserved
from fabric.cli._options import AsJson, GatewayUrls, RedisUrl
from fabric.cli._print import note, print_json, print_lines, table
from fabric.config import ModelName
from fabric.core.admin import Admin
from fabric.errors import InvalidRequest

command = typer.Typer(help="Point stable names at served models, and give models prices.")


def _per_million(tokens: str) -> Any:
    return typer.Option(metavar="PRICE", help=f"For a million {tokens} tokens.")


@command.command("set")
def set_name(
    name: str,
    to: Annotated[
        list[str], typer.Option(metavar="MODEL[=WEIGHT]", help="A model that gets its jobs. Repeatable.")
    ],
    fallback: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="For when that has no worker or fails. Repeatable, in order."),
    ] = None,
    overflow_after: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Also fall back after waiting this long.")
    ] = None,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Make NAME a model to every caller. This replaces all that NAME stood for."""
    values = {"to": _weights(to), "fallback": fallback or (), "overflow_after": overflow_after}
    print_changes(ask(url, redis, lambda admin: admin.set_model(name, values)))


@command.command()
def price(
    model: str,
    input: Annotated[float | None, _per_million("input")] = None,
    output: Annotated[float | None, _per_million("output")] = None,
    cached: Annotated[float | None, _per_million("cached input")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take its prices away.")] = False,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Give a served model prices, for the cost column of `fabric usage`. Those not named stay."""
    prices = {"input": input, "output": output, "cached": cached}
    changes = {name: value for name, value in prices.items() if value is not None}
    if remove == bool(changes):
        raise InvalidRequest("Give either prices, with --input and --output, or --remove.")

    async def change(admin: Admin) -> None:
        if remove:
            return print_changes(await admin.remove_price(model))
        print_changes(await admin.update_price(model, changes))
        return warn_of_unserved([model], await admin.models())

    ask(url, redis, change)


@command.command("list")
def show(as_json: AsJson = False, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Show the model names and the served models."""
    models = ask(url, redis, lambda admin: admin.models())
    if as_json:
        print_json(models)
    elif models:
        rows = [
            {
                "MODEL": model.name,
                "WORKERS": model.workers,
                "POINTS AT": describe({name: getattr(model, name) for name in ModelName.__struct_fields__}),
                "PRICES": describe(msgspec.to_builtins(model.price) or {}),
            }
            for model in models
        ]
        print_lines(table(rows))
    else:
        note("There are no models. Start a worker with `fabric worker --engine URL`.")


@command.command()
def remove(name: str, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Remove a model name, or forget a model that no worker serves."""
    print_changes(ask(url, redis, lambda admin: admin.remove_model(name)))


def _weights(targets: Sequence[str]) -> dict[str, float]:
    weights: dict[str, float] = {}
    for target in targets:
        model, _, weight = target.rpartition("=") if "=" in target else (target, "", "1")
        if model in weights:
            raise InvalidRequest(f"--to names {model!r:.80} twice.")
        try:
            weights[model] = float(weight.removesuffix("%"))
        except ValueError:
            raise InvalidRequest(
                f"--to takes MODEL or MODEL=WEIGHT, such as m=90, not {target!r:.80}."
            ) from None
    return weights
