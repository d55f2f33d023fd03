"""Finds a server on PATH, or fetches conda-forge's build of it."""

import asyncio
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from fabric.local import cache


class Package(NamedTuple):
    program: str
    spec: str


VALKEY = Package("valkey-server", "valkey-server >=8")
# The CUDA builds are gigabytes. An `ollama` on PATH uses whatever GPU it was built for.
OLLAMA = Package("ollama", "ollama >=0.24,<0.25 cpu*")


def find(package: Package, *substitutes: str) -> str:
    """The path of the package's program, or of one of the programs that can stand in for it."""
    installed = (shutil.which(name) for name in (package.program, *substitutes))
    return next(filter(None, installed), None) or fetch(package)


def fetch(package: Package) -> str:
    """The path of conda-forge's build, whatever is on PATH."""

    def build(prefix: Path) -> None:
        with cache.fetching(package.program):
            asyncio.run(_install(package.spec, prefix))

    return str(cache.entry(f"programs/{package.program}", build) / "bin" / package.program)


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    downloads = cache.root() / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=downloads / "packages", show_progress=sys.stderr.isatty()
    )
