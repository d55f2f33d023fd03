"""How the local commands behave toward the terminal that runs them."""

import signal
import sys

from fabric.text import printable


def say(message: str) -> None:
    """One line of progress, kept off stdout."""
    print(printable(message), file=sys.stderr, flush=True)


def treat_sigterm_as_ctrl_c() -> None:
    """Both then raise KeyboardInterrupt, which stops the servers in reverse order."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
