"""Forty streams on two engines, and the busier engine (or its worker) gets SIGKILL in mid-answer."""

import asyncio
import itertools
from time import perf_counter

from benchmarks.compare import plots
from benchmarks.compare.systems import front
from benchmarks.load import is_whole
from benchmarks.rig import bench, header, row
from fabric.bench.load import prompt, sample
from fabric.testing import read
from tests.support import eventually

STREAMS, TOKENS, PACE = 40, 100, 0.02
LONGEST_PAUSE = {"engine": 0.5, "worker": 1.5}


async def measure(name, victim):
    """The streams, and when the kill came."""
    with bench() as rig:
        engines = [rig.engine(name=letter, slots=STREAMS, pace=PACE) for letter in "AB"]
        async with front(rig, name, engines) as system:
            before = sum(engine.stats().requests for engine in engines)
            calls = asyncio.gather(
                *(sample(system.wire, prompt(50), TOKENS, timeout=15) for _ in range(STREAMS))
            )
            await eventually(lambda: sum(engine.stats().requests for engine in engines) >= before + STREAMS)
            await asyncio.sleep(TOKENS * PACE * 0.4)
            busier = max(engines, key=lambda engine: engine.stats().running)
            killed = perf_counter()
            (busier if victim == "engine" else system.processes[f"worker-{busier.settings.name}"]).kill()
            return await calls, killed


def pause(timing):
    return max(later - earlier for earlier, later in itertools.pairwise(timing.outputs))


def draw_stream(path, timing, killed):
    first, second = read(timing.text).engines
    seam = timing.text.count(f" {first}.")
    times = [at - timing.began for at in timing.outputs]
    with plots.panels(path, 1, width=7) as axes:
        axes.plot(times[:seam], range(seam), ".", color=plots.OURS, label=f"written by engine {first}")
        axes.plot(
            times[seam:], range(seam, TOKENS), ".", color=plots.SECOND, label=f"written by engine {second}"
        )
        axes.axvline(killed - timing.began, color="black", linewidth=0.8, linestyle="--")
        gap = (times[seam] - times[seam - 1]) * 1000
        note = f"kill -9 engine {first}\nnext token {gap:.0f} ms after the last"
        axes.annotate(note, (killed - timing.began, TOKENS * 0.08), (6, 0), textcoords="offset points")
        axes.set(title="One answer, as its reader received it", xlabel="seconds", ylabel="tokens")
        axes.legend(loc="upper left")


async def run(args):
    header("survival", "killed", f"whole of {STREAMS}", "longest pause in a whole one, s")
    counts, bars = {}, []
    # LiteLLM does not get all the streams onto the engines at once, so its kill would be another test.
    for name in (name for name in args.systems if name != "litellm"):
        for victim in LONGEST_PAUSE if name == "fabric" else ["engine"]:
            timings, killed = await measure(name, victim)
            whole = [timing for timing in timings if is_whole(timing.text, TOKENS)]
            longest = max(map(pause, whole), default=0)
            row(name, victim, len(whole), f"{longest:.2f}")
            if victim == "engine":
                counts[name] = len(whole)
            if name == "fabric":
                moved = [timing for timing in whole if len(read(timing.text).engines) == 2]
                figure = f"{victim} killed: {len(whole)} whole, {len(moved)} moved, pause {longest:.2f} s"
                holds = len(whole) == STREAMS and moved and longest <= LONGEST_PAUSE[victim]
                bars.append((f"{figure} (bar {LONGEST_PAUSE[victim]})", holds))
                if moved and victim == "engine":
                    draw_stream(args.output / "one-stream.svg", max(moved, key=pause), killed)

    with plots.panels(args.output / "survival.svg", 1, width=6) as axes:
        plots.bars(axes, f"Whole answers of {STREAMS}, with one of two engines killed", counts)
    return bars
