"""Finds what a command left running, even once the command is dead."""

import contextlib
import secrets

import psutil


class Family:
    """Every process that has inherited `env`."""

    def __init__(self):
        self.env = {"TEST_FAMILY": secrets.token_hex(8)}

    def members(self, word=""):
        """The living ones, with `word` in their command line."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if self.env.items() <= process.environ().items() and word in " ".join(process.cmdline()):
                    found.append(process)
        return found
