"""Downloads, each in a child process: the libraries' threads cannot be interrupted, and a process can."""

import asyncio
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from fabric.errors import FabricError
from fabric.local import cache
from fabric.local.console import say
from fabric.local.server import Server


class DownloadError(FabricError):
    """A package or a model could not be downloaded."""


def require(library: str, purpose: str) -> None:
    """Raises unless this library of the `local` extra is installed."""
    if not importlib.util.find_spec(library):
        raise FabricError(
            f"{purpose} needs the `local` extra: run `pip install '.[local]'` in Fabric's source."
        )


def package(spec: str, prefix: Path) -> None:
    """Installs a conda-forge package, and what it needs, under `prefix`."""
    _fetch(spec.split()[0], "rattler", spec, prefix)


def weights(repository: str, folder: Path) -> None:
    """Copies a Hugging Face model's safetensors and tokenizer into `folder`."""
    _fetch(repository, "huggingface_hub", repository, folder)


def _fetch(name: str, library: str, source: str, folder: Path) -> None:
    require(library, f"Fetching {name}")
    say(f"Fetching {name} into {cache.root()}")
    # The child draws progress bars on the terminal, so it reports a failure in a file.
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as failure:
        argv = [sys.executable, "-P", "-m", __name__, library, source, str(folder), failure.name]
        Server(f"The download of {name}", argv, quiet=False).finish()
        if cause := failure.read():
            raise DownloadError(f"Cannot fetch {name}: {cause}.")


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
    if not any(Path(folder).glob("*.safetensors")):
        raise FileNotFoundError("the repository has no safetensors")


def _cause(error: BaseException) -> str:
    """One line. The hub's client wraps an HTTP status or a network error in paragraphs of advice."""
    if status := getattr(getattr(error, "response", None), "status_code", None):
        hint = " (a private or gated repository needs HF_TOKEN)" if status in (401, 403) else ""
        return f"the hub answered {status}{hint}"
    if error.__cause__:
        return _cause(error.__cause__)
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _main(library: str, source: str, folder: str, failure: str) -> None:
    try:
        if library == "rattler":
            asyncio.run(_install(source, folder))
        else:
            _snapshot(source, folder)
    except Exception as error:  # the libraries' errors share no base class
        Path(failure).write_text(_cause(error), "utf-8", "replace")
    os._exit(0)  # rattler's threads can panic while the interpreter shuts down


if __name__ == "__main__":
    _main(*sys.argv[1:])
