"""`fabric models`"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import typer

from fabric.cli._ask import ask, operator, steer
from fabric.cli._limits import describe, print_changes, warn_of_unserved
from fabric.cli._options import AsJson, RedisUrl
from fabric.cli._print import note, print_json, print_lines, table
from fabric.core.session import Session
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
    redis: RedisUrl = None,
) -> None:
    """Make NAME a model to every caller. This replaces all that NAME stood for."""
    values = {"to": _weights(to), "fallback": fallback or (), "overflow_after": overflow_after}
    print_changes(steer(redis, lambda admin: admin.set("models", name, values)))


@command.command()
def price(
    model: str,
    input: Annotated[float | None, _per_million("input")] = None,
    output: Annotated[float | None, _per_million("output")] = None,
    cached: Annotated[float | None, _per_million("cached input")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take its prices away.")] = False,
    redis: RedisUrl = None,
) -> None:
    """Give a served model prices, for the cost column of `fabric usage`. Those not named stay."""
    prices = {"input": input, "output": output, "cached": cached}
    changes = {name: value for name, value in prices.items() if value is not None}
    if remove == bool(changes):
        raise InvalidRequest("Give either prices, with --input and --output, or --remove.")

    async def change(session: Session) -> None:
        if remove:
            return print_changes(await operator(session).remove("prices", model))
        print_changes(await operator(session).update("prices", model, changes))
        return warn_of_unserved([model], await session.served_models())

    ask(redis, change)


@command.command("list")
def show(as_json: AsJson = False, redis: RedisUrl = None) -> None:
    """Show the model names and the served models."""
    models = ask(redis, _models)
    if as_json:
        print_json(models)
    elif models:
        rows = [
            {
                "MODEL": model["name"],
                "WORKERS": model["workers"],
                "POINTS AT": describe({name: model[name] for name in ("to", "fallback", "overflow_after")}),
                "PRICES": describe(model["price"] or {}),
            }
            for model in models
        ]
        print_lines(table(rows))
    else:
        note("There are no models. Start a worker with `fabric worker --engine URL`.")


@command.command()
def remove(name: str, redis: RedisUrl = None) -> None:
    """Remove a model name, or forget a model that no worker serves."""
    print_changes(steer(redis, lambda admin: admin.remove_model(name)))


async def _models(session: Session) -> list[dict[str, Any]]:
    fleet, config = await session.fleet(), await session.config()
    return [
        {
            "name": name,
            "workers": len(fleet.workers_for(name)),
            "to": {},
            "fallback": (),
            "overflow_after": None,
        }
        | msgspec.to_builtins(config.models.get(name, {}))
        | {"price": msgspec.to_builtins(config.price_of(name))}
        for name in await session.models()
    ]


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
