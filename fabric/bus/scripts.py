"""A script in lua/, ready to be sent to Redis."""

import functools
import hashlib
import re

from fabric.bus import linker
from fabric.bus.schema.messages import READER_POLL as READER_POLL


class Script:
    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def text(self) -> str:
        return "\n".join(line.code for line in linker.link(self.name))

    @functools.cached_property
    def sha(self) -> bytes:
        return hashlib.sha1(self.text.encode(), usedforsecurity=False).hexdigest().encode()

    def locate(self, error: str) -> str:
        """The error, with Redis's line numbers in the linked text turned into files and their lines."""
        return re.sub(r"@?user_script:(\d+)", lambda match: self._origins.get(match[1], match[0]), error)

    @functools.cached_property
    def _origins(self) -> dict[str, str]:
        return {str(n): f"{line.file}:{line.number}" for n, line in enumerate(linker.link(self.name), 1)}
