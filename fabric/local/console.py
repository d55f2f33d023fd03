"""How the local commands talk to the person who runs them."""

import sys

from fabric.text import printable


def say(message: str) -> None:
    """One line of progress, kept off stdout."""
    print(printable(message), file=sys.stderr, flush=True)
