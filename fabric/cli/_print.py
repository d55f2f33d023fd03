"""Tables, JSON and figures, as the commands print them. Nothing printed here can act on a terminal."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

import msgspec
import typer

from fabric.text import printable


class Line(NamedTuple):
    text: str = ""
    bold: bool = False
    color: str | None = None


def table(rows: Sequence[Mapping[str, object]]) -> list[Line]:
    """Rows under their keys as headings. Counts align right, and a column with nothing in it is left out."""
    from rich.cells import cell_len

    columns = []
    for heading in rows[0] if rows else ():
        values = [row[heading] for row in rows]
        if any(value not in (None, "") for value in values):
            cells = [heading, *("-" if value in (None, "") else printable(str(value)) for value in values)]
            width = max(map(cell_len, cells))
            align = str.rjust if any(isinstance(value, int | Decimal) for value in values) else str.ljust
            columns.append([align(cell, width + len(cell) - cell_len(cell)) for cell in cells])
    return [Line("  ".join(row).rstrip(), bold=n == 0) for n, row in enumerate(zip(*columns, strict=True))]


def paragraphs(*blocks: Sequence[Line]) -> list[Line]:
    """The blocks that have lines, with a blank one between them."""
    return [line for block in blocks if block for line in (Line(), *block)][1:]


def print_lines(lines: Iterable[Line]) -> None:
    styled = (typer.style(printable(line.text), bold=line.bold or None, fg=line.color) for line in lines)
    typer.echo("\n".join(styled))


def print_json(value: object) -> None:
    # ASCII only: JSON allows raw C1 controls, which some terminals obey.
    typer.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def note(text: str) -> None:
    typer.echo(printable(text), err=True)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(0, seconds) * 1000:.0f} ms"


def clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S}"
