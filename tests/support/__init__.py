"""Real servers and processes for tests. `Rig` is the way in."""

from tests.support.ports import free_port
from tests.support.waiting import eventually, until

__all__ = ["eventually", "free_port", "until"]
