"""Reads the files that users write, with errors that name the cause."""

import tomllib
from pathlib import Path
from typing import Any

from fabric.errors import InvalidRequest


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{path} is not valid TOML: {error}.") from None


def setting_name(given: str) -> str:
    """A setting may be spelled as its flag is, and in any case."""
    return given.lower().replace("-", "_")
