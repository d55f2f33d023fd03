"""Token rates, from the running totals in the workers' heartbeats."""

import collections
from collections.abc import Sequence

from fabric.fleet import WorkerStatus

HISTORY = 20
_BARS = "▁▂▃▄▅▆▇█"
# Seconds to average over. Samples are not aligned with heartbeats, so one interval may hold two or none.
_WINDOW = 3.0


class Rates:
    """Tokens per second at each of the latest samples: in total, and by worker id."""

    def __init__(self) -> None:
        self.total = collections.deque[float](maxlen=HISTORY)
        self.workers: dict[str, collections.deque[float]] = {}
        self._samples = collections.deque[tuple[float, dict[str, int]]]()

    def add(self, now: float, workers: Sequence[WorkerStatus]) -> None:
        while len(self._samples) > 1 and now - self._samples[1][0] >= _WINDOW:
            self._samples.popleft()
        self.workers = {w.id: self.workers.get(w.id, collections.deque(maxlen=HISTORY)) for w in workers}
        for worker in workers:
            for then, totals in self._samples:
                if worker.id in totals:
                    self.workers[worker.id].append(max(0, worker.tokens - totals[worker.id]) / (now - then))
                    break
        if self._samples:
            self.total.append(sum(rates[-1] for rates in self.workers.values() if rates))
        self._samples.append((now, {worker.id: worker.tokens for worker in workers}))


def sparkline(values: Sequence[float]) -> str:
    """From zero to the largest value. Only zero gets the lowest bar."""
    top = max(values, default=0)
    return "".join(_BARS[max(1, round(value / top * (len(_BARS) - 1))) if value else 0] for value in values)
