"""`fabric top`"""

import asyncio
import collections
import contextlib
import itertools
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import typer

from fabric.cli._ask import ask
from fabric.cli._fleet import NO_WORKERS, queues, warnings
from fabric.cli._options import GatewayUrls, RedisUrl
from fabric.cli._print import Line, paragraphs, print_lines, table
from fabric.cli._rates import HISTORY, Rates, sparkline
from fabric.core.admin import Admin
from fabric.errors import BusUnavailable, InvalidRequest
from fabric.fleet import Fleet
from fabric.text import printable

Draw = Callable[[Sequence[Line]], None]
_GAUGE = 10


def command(
    interval: Annotated[
        float, typer.Option(envvar="FABRIC_INTERVAL", metavar="S", help="Between frames.")
    ] = 1,
    frames: Annotated[
        int | None,
        typer.Option(
            envvar="FABRIC_FRAMES",
            min=1,
            metavar="N",
            help="Print this many frames and end.  [default: 1 if output is not a terminal]",
        ),
    ] = None,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Watch models, queues, workers and token rates. Q or Ctrl-C ends it."""
    if not 0.05 <= interval <= 3600:
        raise InvalidRequest("--interval is from 0.05 to 3600 seconds.")
    with contextlib.suppress(KeyboardInterrupt):
        ask(url, redis, lambda admin: _watch(admin, interval, frames or (None if sys.stdout.isatty() else 1)))


async def _watch(admin: Admin, interval: float, frames: int | None) -> None:
    view = FleetView(await admin.status())  # a wrong URL fails here; a later outage is only shown
    with contextlib.nullcontext(_print_frame) if frames else _screen() as draw:
        if not frames:
            draw(view.lines())
        for _ in range(frames) if frames else itertools.count():
            await asyncio.sleep(interval)
            try:
                view.update(await admin.status())
            except BusUnavailable as error:
                view.outage = str(error)
            draw(view.lines())


def _print_frame(lines: Sequence[Line]) -> None:
    print_lines([*lines, Line()])


@contextlib.contextmanager
def _screen() -> Iterator[Draw]:
    from rich.live import Live
    from rich.text import Text

    def draw(lines: Sequence[Line]) -> None:
        if len(lines) > (height := live.console.height):
            lines = [*lines[: height - 1], Line(f"… and {len(lines) - height + 1} more lines")]
        text = Text(no_wrap=True, overflow="ellipsis")
        for line in lines:
            text.append(printable(line.text) + "\n", line.color or ("bold" if line.bold else None))
        live.update(text, refresh=True)

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # to restore the terminal
    with _keyboard(), Live(screen=True, auto_refresh=False) as live:
        yield draw


@contextlib.contextmanager
def _keyboard() -> Iterator[None]:
    """Turns off the terminal's echo, and makes Q act as Ctrl-C."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield
        return
    import termios
    import tty

    def on_keys() -> None:
        keys = os.read(keyboard, 1024)
        if not keys or b"q" in keys.lower():  # nothing to read means that the terminal is gone
            loop.remove_reader(keyboard)
            signal.raise_signal(signal.SIGINT)

    keyboard, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    before = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    loop.add_reader(keyboard, on_keys)
    try:
        yield
    finally:
        loop.remove_reader(keyboard)
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)


class FleetView:
    """The fleet as last seen, and its recent past."""

    def __init__(self, fleet: Fleet) -> None:
        self._rates = Rates()
        self._jobs: dict[str, collections.deque[int]] = {}
        self.update(fleet)

    def update(self, fleet: Fleet) -> None:
        self._fleet, self._seen, self.outage = fleet, time.strftime("%H:%M:%S"), ""
        self._rates.add(time.monotonic(), fleet.workers)
        self._jobs = {m.name: self._jobs.get(m.name, collections.deque(maxlen=HISTORY)) for m in fleet.models}
        for model in fleet.models:
            self._jobs[model.name].append(model.running + model.queued)

    def lines(self) -> list[Line]:
        """Workers come last, since a short terminal cuts the end off."""
        fleet = self._fleet
        return paragraphs(self._summary(), warnings(fleet), self._models(), queues(fleet), self._workers())

    def _summary(self) -> list[Line]:
        fleet, rates = self._fleet, self._rates.total
        running, queued = sum(m.running for m in fleet.models), sum(m.queued for m in fleet.models)
        counts = f"{self._seen}  workers {len(fleet.workers)}  running {running}  queued {queued}"
        summary = Line(
            f"{counts}  tokens/s {rates[-1]:.0f} {sparkline(rates)}" if rates else counts, bold=True
        )
        if self.outage:
            return [summary, Line(f"Out of date, trying again. {self.outage}", color="red")]
        return [summary]

    def _models(self) -> list[Line]:
        return table(
            [
                {
                    "MODEL": model.name,
                    "WORKERS": model.workers,
                    "LOAD": _gauge(model.running, model.capacity),
                    "QUEUED": model.queued,
                    "RECENT JOBS": sparkline(self._jobs[model.name]),
                }
                for model in self._fleet.models
            ]
        )

    def _workers(self) -> list[Line]:
        paired = any(worker.role != "mixed" for worker in self._fleet.workers)
        rows = [
            {
                "WORKER": worker.name,
                "STATE": worker.state,
                "ROLE": worker.role if paired else None,
                "SHARD": worker.shard if self._fleet.shards[1:] else None,
                "LOAD": _gauge(worker.running, worker.capacity),
                "TOKENS/S": round(rates[-1]) if (rates := self._rates.workers[worker.id]) else None,
                "RECENT": sparkline(rates),
                "FAILED": worker.failed,
                "MODELS": ", ".join(worker.models),
            }
            for worker in sorted(self._fleet.workers, key=lambda worker: worker.state == "ready")
        ]
        return table(rows) or [NO_WORKERS]


def _gauge(used: int, slots: int) -> str:
    filled = min(_GAUGE, math.ceil(_GAUGE * used / max(1, slots)))
    return f"{'█' * filled:·<{_GAUGE}} {used}/{slots}"
