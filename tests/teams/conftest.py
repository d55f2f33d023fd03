import time

import pytest

from tests.support import until

DAY = 86_400


@pytest.fixture(autouse=True)
def _not_across_midnight():
    """Usage and budgets start again at 00:00 UTC, so a test that is due just before then waits for it."""
    until(lambda: time.time() % DAY < DAY - 45)
