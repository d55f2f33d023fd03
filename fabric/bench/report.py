"""The figures of one run, and how they are shown."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from msgspec import Struct
from rich import box
from rich.table import Table


class Percentiles(Struct, frozen=True):
    """In milliseconds, by nearest rank: each is a time that was really seen."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Iterable[float]) -> Self | None:
        if not (ranked := sorted(seconds)):
            return None
        return cls(*(ranked[math.ceil(len(ranked) * p / 100) - 1] * 1000 for p in (50, 90, 99)))


class Report(Struct, frozen=True, kw_only=True):
    """Rates and times count only the requests that succeeded."""

    concurrency: int | None
    rate: float | None
    seconds: float
    succeeded: int
    failed: int
    errors: dict[str, int]
    tokens: int
    requests_per_second: float
    tokens_per_second: float
    first_token_ms: Percentiles | None
    inter_token_ms: Percentiles | None
    latency_ms: Percentiles | None

    @property
    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"


def table(reports: Sequence[Report]) -> Table:
    """A block of three rows for each run."""
    rows = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for title in ("load", "ok", "failed", "req/s", "tokens/s", "ms", "p50", "p90", "p99"):
        rows.add_column(title, justify="left" if title in ("load", "ms") else "right", overflow="fold")
    for report in reports:
        rates = f"{report.requests_per_second:,.1f}", f"{report.tokens_per_second:,.0f}"
        totals = [report.load, f"{report.succeeded:,}", f"{report.failed:,}", *rates]
        for name, times in (
            ("first token", report.first_token_ms),
            ("inter-token", report.inter_token_ms),
            ("latency", report.latency_ms),
        ):
            cells = [f"{ms:,.1f}" for ms in (times.p50, times.p90, times.p99)] if times else ["-"] * 3
            rows.add_row(*totals, name, *cells)
            totals = [""] * len(totals)
        rows.add_section()
    return rows


def commonest_errors(reports: Iterable[Report]) -> list[tuple[str, int]]:
    return sum((Counter(report.errors) for report in reports), Counter[str]()).most_common(5)
