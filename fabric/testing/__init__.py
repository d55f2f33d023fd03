"""A simulated LLM server for tests and benchmarks: no model, no GPU, and faults on demand.

    with SimulatedEngine(slots=4, pace=0.01) as engine:
        engine.inject("cut", after=5)
        ...                                  # run a worker on engine.url, and ask it something
        assert read(answer).tokens == 16     # raises if a token is missing, repeated or foreign

`python -m fabric.testing --help` runs one from a shell.
"""

from fabric.testing._engine import SimulatedEngine
from fabric.testing._text import Reading, read
from fabric.testing._types import Received, Stats

__all__ = ["Reading", "Received", "SimulatedEngine", "Stats", "read"]
