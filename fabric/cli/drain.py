"""`fabric drain`"""

import asyncio
from typing import Annotated

import typer

from fabric.cli._ask import ask
from fabric.cli._options import GatewayUrls, RedisUrl
from fabric.cli._print import Line, note, print_lines
from fabric.core.admin import Admin
from fabric.errors import InvalidRequest
from fabric.fleet import WorkerStatus


def command(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="A worker's name or id.")],
    undo: Annotated[bool, typer.Option("--undo", help="Put it back in service.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return once its last job has ended.")] = False,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Give a worker no new jobs. Those that can continue elsewhere move, and it finishes the rest."""
    if undo and wait:
        raise InvalidRequest("--wait is for draining, so it does not go with --undo.")
    ask(url, redis, lambda admin: _drain(admin, worker, undo, wait))


async def _drain(admin: Admin, name: str, undo: bool, wait: bool) -> None:
    def named(workers: tuple[WorkerStatus, ...]) -> list[WorkerStatus]:
        return [worker for worker in workers if name in (worker.name, worker.id)]

    await (admin.undrain if undo else admin.drain)(name)
    matched = named((await admin.status()).workers)
    if wait and (running := sum(worker.running for worker in matched)):
        note(f"Waiting for {running} running job(s).")
        while any(worker.running for worker in matched):
            await asyncio.sleep(0.2)
            matched = named((await admin.status()).workers)
    print_lines(Line(f"{w.name} is {w.state}, with {w.running} job(s) running.") for w in matched)
