import os
import sys
from typing import NamedTuple
from unittest import mock

import pytest

import fabric
from fabric.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def mistake(self):
        """The message, which must be all that the command did."""
        assert self.status and not self.out
        [line] = self.err.splitlines()
        assert line.startswith("fabric: ") and line.isprintable()
        return line

    def row(self, first):
        """The words of the first line that starts with this one."""
        return next(words for words in map(str.split, self.out.splitlines()) if words[:1] == [first])


@pytest.fixture
def run(capsys):
    """Runs the real entry point in this process, which is many times quicker than starting one."""

    def run(*args, **variables):
        with (
            mock.patch.object(sys, "argv", ["fabric", *map(str, args)]),
            mock.patch("fabric.service.run", side_effect=AssertionError("it would serve for ever")),
            mock.patch.dict(os.environ, variables),
            pytest.raises(SystemExit) as ending,
        ):
            main()
        return Ran(ending.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def client(rig, monkeypatch):
    """Also points `run` at the rig."""
    monkeypatch.setenv("FABRIC_REDIS_URL", rig.url)
    with fabric.Client(rig.url) as client:
        yield client
