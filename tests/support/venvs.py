"""Installs the official vLLM and SGLang releases into the user's cache, each in its own virtualenv.

`cpu/` has their pins, and what stands in for their GPU kernels.
"""

import hashlib
import subprocess
import sys
from pathlib import Path

from fabric.local import cache, downloads, models
from fabric.local.console import say
from tests.support.model import model, models_used

RECIPES = Path(__file__).with_name("cpu")
THINK_TEMPLATE = RECIPES / "think.jinja"
_UV = "uv==0.13.15"


def install(engine):
    """The virtualenv's `bin` folder. Changing a pin makes a new one."""
    torch, requirements = (RECIPES / engine / name for name in ("torch.txt", "requirements.txt"))

    def build(folder):
        say(f"Installing {engine} into {folder}")
        python = folder / "bin/python"
        _run(sys.executable, "-m", "venv", folder)
        # pip installs PyTorch, because the user's pip settings may choose a smaller, CPU-only build.
        _run(python, "-m", "pip", "install", _UV, "-r", torch)
        uv = [python, "-m", "uv", "pip", "install", "--python", python]
        _run(*uv, "--no-deps", "--compile-bytecode", "-r", requirements)

    return cache.entry(f"engines/{engine}-{_digest(torch, requirements)}", build) / "bin"


def tagged_model(python):
    """A folder with the tests' model, given reasoning and tool tags. `python` is an engine's."""
    try:
        return _tagged(model(), python)
    except downloads.DownloadError as error:  # the cache has Ollama's copy, but the hub no longer serves it
        say(f"{error} Using {models.FALLBACK} instead.")
        return _tagged(models.FALLBACK, python)


def _tagged(repository, python):
    script = RECIPES / "add_tags.py"

    def build(folder):
        downloads.weights(repository, folder)
        _run(python, script, folder)

    folder = cache.entry(f"engines/{models.served_name(repository)}-{_digest(script, THINK_TEMPLATE)}", build)
    models_used.add(repository)
    return folder


def _digest(*files):
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def _run(*argv):
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
