"""Finds what a command left running, even once the command is dead."""

import contextlib
import secrets

import psutil


class Family:
    """Every process that has inherited `env`, and the children that a call of `members` saw them have.

    Redis is found only as a child, because it writes its title over its environment.
    """

    def __init__(self):
        self.env = {"TEST_FAMILY": secrets.token_hex(8)}
        self._seen = set()

    def members(self, word=""):
        """The living ones, oldest first, with `word` in their command line."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if self.env.items() <= process.environ().items():
                    self._seen |= {process, *process.children()}
        found = []
        for process in sorted(self._seen, key=lambda process: (process.create_time(), process.pid)):
            with contextlib.suppress(psutil.Error):
                # A zombie has no command line.
                if process.is_running() and (line := " ".join(process.cmdline())) and word in line:
                    found.append(process)
        return found
