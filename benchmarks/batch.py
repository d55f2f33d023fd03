"""`fabric batch` on a file of a tenth of the lines, then on all of them.

The engines' busy share is taken over the command's whole life, start-up and the check of the file included.
"""

import contextlib
import json
import random
import time

import psutil

from benchmarks.load import is_whole
from benchmarks.rig import bench, flags, header, memory, row, verdict
from fabric.bench.load import prompt
from fabric.protocol.routes import CHAT

ENGINES, TOKENS = 2, 11


def line_of(number, spread):
    """Its answer has TOKENS, give or take `spread`."""
    tokens = TOKENS + random.Random(number).randint(-spread, spread)
    body = {"model": "m", "messages": [{"role": "user", "content": prompt(50)}], "max_tokens": tokens}
    return {"custom_id": f"{number}:{tokens}", "method": "POST", "url": CHAT, "body": body}


def measure(rig, engines, lines, spread):
    source, output = rig.folder / f"{lines}.jsonl", rig.folder / f"{lines}.out.jsonl"
    with source.open("w") as file:
        file.writelines(json.dumps(line_of(number, spread)) + "\n" for number in range(lines))

    busy_before, began, peak = sum(engine.stats().busy for engine in engines), time.perf_counter(), 0
    command = rig.spawn("batch", source, "--output", output)
    while command.running:
        with contextlib.suppress(psutil.Error):  # it may have just ended
            peak = max(peak, memory(command))
        time.sleep(0.05)
    seconds = time.perf_counter() - began
    assert command.wait() == 0, command.log[-2000:]

    busy = sum(engine.stats().busy for engine in engines) - busy_before
    share = busy / (seconds * sum(engine.settings.slots for engine in engines))
    with output.open() as file:
        answered = [line["custom_id"] for line in map(json.loads, file) if is_answered(line)]
    row(f"{lines:,}", f"{seconds:.1f}", f"{lines / seconds:,.0f}", f"{share:.1%}", f"{peak:.0f}")
    return seconds / lines, share, peak, len(answered) == len(set(answered)) == lines


def is_answered(line):
    text = line["response"]["body"]["choices"][0]["message"]["content"]
    return is_whole(text, int(line["custom_id"].partition(":")[2]))


def main(args):
    with bench() as rig:
        engines = [rig.engine(slots=args.slots, pace=args.pace) for _ in range(ENGINES)]
        for engine in engines:
            rig.serve(engine)
        header("lines", "seconds", "lines/s", "engines busy", "peak MB")
        small, *_ = measure(rig, engines, args.lines // 10, args.spread)
        large, busy, peak, complete = measure(rig, engines, args.lines, args.spread)
    return [
        ("every line has exactly one whole answer", complete),
        (f"the engines are {busy:.1%} busy (bar 95%)", busy >= 0.95),
        (f"the command takes {peak:.0f} MB (bar 200)", peak < 200),
        (f"ten times the lines take {10 * large / small:.1f} times as long (bar 11)", large / small <= 1.1),
    ]


if __name__ == "__main__":
    verdict(main(flags(__doc__, lines=100_000, slots=256, pace=0.1, spread=5)))
