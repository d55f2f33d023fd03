"""One look for all the plots. The same figures give the same file, so a rerun makes a small diff."""

import contextlib

import matplotlib
from matplotlib.figure import Figure

from benchmarks.rig import hardware

OURS, THEIRS, SECOND = "#1f6feb", "#9aa4af", "#e8710a"
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fabric",
}


@contextlib.contextmanager
def panels(path, count, width=3.3):
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width * count, 3), layout="constrained")
        yield figure.subplots(1, count)
        figure.supxlabel(f"Simulated engines, on {hardware()}", size=7, color="gray")
        figure.savefig(path, metadata={"Date": None})


def bars(axes, title, values, digits=0):
    """A bar for each system. One that dwarfs the rest runs off the edge, and its label tells its size."""
    *_, second, largest = sorted([0, *values.values()])
    edge = (second * 1.5 if largest > 5 * second > 0 else largest) or 1
    colors = [OURS if name.startswith("fabric") else THEIRS for name in values]
    drawn = axes.barh(list(values), [min(value, edge) for value in values.values()], color=colors)
    labels = [f"{'› ' * (value > edge)}{value:,.{digits}f}" for value in values.values()]
    axes.bar_label(drawn, labels, padding=3)
    axes.set(title=title, xlim=(0, edge * 1.3), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()
