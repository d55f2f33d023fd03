"""`fabric bench`"""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from fabric.cli._options import AsJson, RedisUrl
from fabric.cli._print import note
from fabric.errors import InvalidRequest

_DEFAULT_CONCURRENCY, _DEFAULT_SECONDS = "8", 10
_MOST = 100_000


def command(
    url: Annotated[str | None, typer.Option(help="An OpenAI-style server to load, not the fabric.")] = None,
    model: Annotated[str | None, typer.Option(help="May be left out when there is only one.")] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(help="Concurrent callers, in a closed loop.  [default: 8]", metavar="N,..."),
    ] = None,
    rate: Annotated[
        str | None, typer.Option(help="Poisson arrivals a second instead.", metavar="R,...")
    ] = None,
    requests: Annotated[int | None, typer.Option(help="Send this many in each run.", min=1)] = None,
    duration: Annotated[
        float | None, typer.Option(help="Seconds to send for.  [default: 10, without --requests]")
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(help="Words in a prompt.", min=0, max=10**7)] = 100,
    max_tokens: Annotated[int, typer.Option(help="The limit on each answer.", min=1)] = 100,
    extra_body: Annotated[str, typer.Option(help="More fields for each request.", metavar="JSON")] = "{}",
    api_key: Annotated[str | None, typer.Option(help="The bearer token for --url.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a request has failed.")] = 300,
    seed: Annotated[int, typer.Option(help="Fixes the times of Poisson arrivals.")] = 0,
    plot: Annotated[
        Path | None, typer.Option(help="Draw latency against throughput.", metavar="FILE")
    ] = None,
    as_json: AsJson = False,
    redis: RedisUrl = None,
) -> None:
    """Load-test the fabric, or any OpenAI-style URL.

    Several values of --concurrency or --rate, with commas between, make a sweep. Exits 1 if any
    request failed.
    """
    from rich.console import Console

    from fabric import service
    from fabric.bench import targets
    from fabric.bench.load import Load
    from fabric.bench.report import Report, commonest_errors, table
    from fabric.bench.sweep import sweep

    if concurrency and rate:
        raise InvalidRequest("Give --concurrency or --rate, not both")
    if duration is None:
        duration = math.inf if requests else _DEFAULT_SECONDS
    if not (duration > 0 and 0 < timeout < math.inf):
        raise InvalidRequest("--duration and --timeout must be more than 0 seconds")
    levels = (
        [{"rate": level} for level in _levels("--rate", rate, float)]
        if rate is not None
        else [{"concurrency": n} for n in _levels("--concurrency", concurrency or _DEFAULT_CONCURRENCY, int)]
    )
    shape: dict[str, Any] = {"prompt_tokens": prompt_tokens, "max_tokens": max_tokens, "timeout": timeout}
    loads = [Load(requests=requests, seconds=duration, seed=seed, **shape, **level) for level in levels]
    try:
        fields = msgspec.json.decode(extra_body, type=dict[str, Any])
    except ValueError as error:
        raise InvalidRequest(f"--extra-body must be a JSON object: {error}") from None
    if plot:
        try:
            from fabric.bench import plot as plotting
        except ModuleNotFoundError:
            raise InvalidRequest("--plot needs the `plots` extra: install matplotlib") from None
        plotting.check(plot)
    reports: list[Report] = []

    async def measure() -> None:
        async with (
            targets.fabric_target(redis, model, extra_body=fields)
            if url is None
            else targets.url_target(url, model, api_key=api_key, extra_body=fields)
        ) as target:
            async for report in sweep(target, loads):
                reports.append(report)
                if as_json:
                    print(msgspec.json.encode(report).decode(), flush=True)

    try:
        service.run(measure())
    finally:  # Ctrl-C in a long sweep keeps the runs that ended
        if reports and not as_json:
            Console().print(table(reports))
    if plot:
        plotting.draw(reports, plot)
    for message, count in commonest_errors(reports):
        note(f"{count:,} failed: {message}")
    if any(report.failed for report in reports):
        raise typer.Exit(1)


def _levels(flag: str, text: str, kind: type[float]) -> list[Any]:
    try:
        levels = [kind(word) for word in text.split(",")]
    except ValueError:
        levels = [0]
    if not all(0 < level <= _MOST for level in levels):
        raise InvalidRequest(f"{flag} takes numbers above 0 and up to {_MOST:,}, such as 8 or 1,4,16")
    return levels
