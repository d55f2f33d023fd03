"""Assembles each script in lua/ from its own file and the modules of lua/lib/ that it includes."""

import functools
import hashlib
import re
from importlib import resources

import msgspec

from fabric.bus.versions import OLDEST_COMPATIBLE, SCRIPT_VERSION
from fabric.fleet import ShardSettings

READER_POLL = 2.0
"""Seconds between a waiting reader's reads of its job, which show that the reader is still there."""

_INCLUDE = re.compile(r"^--#include (\w+)$", re.MULTILINE)


def _source(name: str) -> str:
    return (resources.files(__package__) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


def _constants() -> str:
    """The values that Lua and Python must agree on."""
    settings = msgspec.structs.asdict(ShardSettings())
    return (
        f"local DEFAULT_SETTINGS = {{ {', '.join(f'{k} = {v!r}' for k, v in settings.items())} }}\n"
        f"local SCRIPT_VERSION, OLDEST_COMPATIBLE = {SCRIPT_VERSION}, {OLDEST_COMPATIBLE}\n"
        f"local READER_POLL = {READER_POLL * 1000:.0f}"
    )


class Script:
    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def text(self) -> str:
        included = set()

        def include(match: re.Match[str]) -> str:
            if (name := match[1]) in included:
                return ""
            included.add(name)
            return _constants() if name == "constants" else _INCLUDE.sub(include, _source(f"lib/{name}"))

        return _INCLUDE.sub(include, _source(self.name))

    @functools.cached_property
    def sha(self) -> bytes:
        return hashlib.sha1(self.text.encode(), usedforsecurity=False).hexdigest().encode()
