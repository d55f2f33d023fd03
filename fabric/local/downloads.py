"""Downloads, each in a child process: the libraries' threads cannot be interrupted, and a process can."""

import asyncio
import importlib.util
import os
import sys
from pathlib import Path

from fabric.errors import FabricError
from fabric.local import cache
from fabric.local.console import say
from fabric.local.server import Server


def package(spec: str, prefix: Path) -> None:
    """Installs a conda-forge package, and what it needs, under `prefix`."""
    _fetch(spec.split()[0], "rattler", spec, prefix)


def weights(repository: str, folder: Path) -> None:
    """Copies a Hugging Face model's safetensors and tokenizer into `folder`."""
    _fetch(repository, "huggingface_hub", repository, folder)


def _fetch(name: str, library: str, source: str, folder: Path) -> None:
    if not importlib.util.find_spec(library):
        raise FabricError(
            f"Fetching {name} needs the `local` extra: run `pip install '.[local]'` in Fabric's source."
        )
    say(f"Fetching {name} into {cache.root()}")
    argv = [sys.executable, "-P", "-m", __name__, library, source, str(folder)]
    Server(f"The download of {name}", argv, quiet=False).finish()


async def _install(spec: str, prefix: str) -> None:
    import rattler

    shared = cache.root() / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=shared / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=shared / "packages")


def _snapshot(repository: str, folder: str) -> None:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "*.jinja", "*.safetensors", "tokenizer.model"]
    snapshot_download(repository, local_dir=folder, allow_patterns=wanted, ignore_patterns="*/*")


def _main(library: str, source: str, folder: str) -> None:
    try:
        if library == "rattler":
            asyncio.run(_install(source, folder))
        else:
            _snapshot(source, folder)
    except Exception as error:  # their errors share no base class
        say(f"fabric: Cannot fetch {source}: {' '.join(str(error).split())}")
        os._exit(1)
    os._exit(0)  # rattler's threads can panic while the interpreter shuts down


if __name__ == "__main__":
    _main(*sys.argv[1:])
