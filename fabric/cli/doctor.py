"""`fabric doctor`"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

import typer

from fabric.cli._options import AsJson, RedisUrl, headers_by_line
from fabric.cli._print import Line, print_json, print_lines
from fabric.doctor import Finding
from fabric.errors import InvalidRequest

_COLORS = {"ok": None, "warn": "yellow", "fail": "red"}


def command(
    context: typer.Context,
    engine: Annotated[str | None, typer.Option(metavar="URL", help="An engine to check.")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The engine's model to probe, which loads it.  [default: those loaded]"
        ),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="'K: V'", envvar="FABRIC_HEADER", help="Sent to the engine. Repeatable."),
    ] = None,
    gateway: Annotated[str | None, typer.Option(metavar="URL", help="A gateway to check.")] = None,
    as_json: AsJson = False,
    redis: RedisUrl = None,
) -> None:
    """Check a Redis, an engine or a gateway, and say what to change."""
    if model and engine is None:
        raise InvalidRequest("--model names a model of an engine. Give --engine too.")
    header = headers_by_line(context, header)

    async def report() -> list[dict[str, str]]:
        rows = []
        async for subject, finding in _findings(redis, engine, model, header or [], gateway):
            rows.append({"subject": subject, "result": finding.result, "message": finding.message})
            if not as_json:
                text = f"{finding.result:4}  {subject:7}  {finding.message}"
                print_lines([Line(text, color=_COLORS[finding.result])])
        return rows

    rows = asyncio.run(report())
    if as_json:
        print_json(rows)
    if any(row["result"] == "fail" for row in rows):
        raise typer.Exit(1)


async def _findings(
    redis: str | None, engine: str | None, model: str | None, headers: list[str], gateway: str | None
) -> AsyncIterator[tuple[str, Finding]]:
    """Validates every argument before the first check. With none given, it checks the default Redis."""
    from fabric.core.session import Session
    from fabric.doctor import engine as engine_checks
    from fabric.doctor import gateway as gateway_checks
    from fabric.doctor import redis as redis_checks
    from fabric.worker.engine.engine import Engine
    from fabric.worker.settings import WorkerSettings

    async with contextlib.AsyncExitStack() as stack:
        checks: dict[str, AsyncIterator[Finding]] = {}
        if redis or (engine is None and gateway is None):
            checks["redis"] = redis_checks.check(await stack.enter_async_context(Session(redis)))
        if engine is not None:
            client = Engine(engine, headers=WorkerSettings(engine=engine, header=tuple(headers)).headers)
            stack.callback(client.close)
            checks["engine"] = engine_checks.check(client, model)
        if gateway is not None:
            checks["gateway"] = gateway_checks.check(gateway_checks.base_url(gateway))
        for subject, findings in checks.items():
            async for finding in findings:
                yield subject, finding
