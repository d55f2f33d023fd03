"""Latency against throughput, with a point for each run of a sweep."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from fabric.bench.report import Report
from fabric.errors import InvalidRequest


def check(path: Path) -> None:
    """Finds a bad path before the sweep, not after it."""
    if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise InvalidRequest(f"Cannot plot to {path}: give it an ending such as .svg, .png or .pdf")
    if not path.parent.is_dir():
        raise InvalidRequest(f"Cannot plot to {path}: its folder does not exist")


def draw(reports: Sequence[Report], path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    titles = {
        "first_token_ms": "Time to first token",
        "inter_token_ms": "Inter-token time",
        "latency_ms": "Latency",
    }
    for axes, (measure, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        points = [(report, times) for report in reports if (times := getattr(report, measure))]
        throughputs = [report.tokens_per_second for report, _ in points]
        for rank in ("p50", "p90", "p99"):
            axes.plot(throughputs, [getattr(times, rank) for _, times in points], marker="o", label=rank)
        for report, times in points:
            place = report.tokens_per_second, times.p99
            axes.annotate(report.load, place, (0, 6), textcoords="offset points", ha="center", size=8)
        axes.margins(0.12)
        axes.set(title=title, xlabel="tokens/s", ylabel="ms", xlim=(0, None), ylim=(0, None))
        axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise InvalidRequest(f"Cannot plot to {path}: {error.strerror}") from None
