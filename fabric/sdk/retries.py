"""For how long a request over HTTP is tried again, and how often."""

import math
import random
import time

READ_TIMEOUT = 10.0
"""A gateway that is silent for this long is passed over. It is well within the default `caller_grace`."""
PATIENCE = 3.0
"""For a request that no gateway has taken. A Redis client's is the same."""
RESUME_PATIENCE = 60.0
"""For one that has a job, or may have."""


class Backoff:
    """The pauses between the tries of one request."""

    def __init__(self, patience: float = PATIENCE) -> None:
        self.tried = False
        self.may_have_job = False
        self._patience = patience
        self._failing_since = math.inf

    def connected(self) -> None:
        self.may_have_job, self._failing_since = True, math.inf

    def pause(self) -> float | None:
        """After a failure: the seconds until the next try, or None to give up."""
        now = time.monotonic()
        self.tried, self._failing_since = True, min(self._failing_since, now)
        failing = now - self._failing_since
        if failing >= (RESUME_PATIENCE if self.may_have_job else self._patience):
            return None
        return random.uniform(0.5, 1) * min(0.05 + failing / 2, 1)
