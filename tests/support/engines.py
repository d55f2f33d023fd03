"""Real LLM servers, on the model that `fabric demo` uses."""

import json
import os
import shutil
import subprocess
import urllib.request

import psutil

from fabric.local import models, ollama, programs
from tests.support.model import model
from tests.support.ports import free_port
from tests.support.processes import Process

_LLAMA_CPP = programs.Package("llama-server", "llama.cpp >=9222 cpu*")
_CLOSED_CHATML = """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


class _RealEngine(Process):
    """`kill` ends its children too, and `start` brings it back at the same `url`."""

    url: str
    _health: str

    def start(self):
        super().start()
        self.until(self._healthy)

    def kill(self):
        self.close()

    def _healthy(self):
        try:
            urllib.request.urlopen(self.url + self._health).close()
        except OSError:
            return False
        return True


class Ollama(_RealEngine):
    """`model` continues a partial answer. `closed_model`, on the same weights, starts a new one."""

    model = "small:latest"
    closed_model = "closed:latest"
    _health = "/"

    def __init__(self, folder):
        port = free_port()
        self.url, store = f"http://127.0.0.1:{port}", folder / f"ollama-{port}"
        # The weights are linked. The rest is copied, because Ollama may rewrite it.
        shutil.copytree(models.store(model()), store, copy_function=_link_if_large)
        [manifests] = store.glob("models/manifests/*/library/*")
        manifests.rename(manifests.with_name("small"))  # one name, whichever model the tests run on
        env = ollama.environment(store, port)
        super().__init__([ollama.program(), "serve"], store / f"ollama-{port}.log", env)
        (store / "Modelfile").write_text(f'FROM {self.model}\nTEMPLATE """{_CLOSED_CHATML}"""')
        create = [ollama.program(), "create", self.closed_model]
        subprocess.run(create, cwd=store, env=env, check=True, capture_output=True)

    def kill_runners(self):
        """Kills the processes that hold its loaded models, and leaves the server up."""
        runners = psutil.Process(self.pid).children()
        assert runners
        for runner in runners:
            runner.kill()


class LlamaServer(_RealEngine):
    """Serves chat and embeddings in two slots."""

    model = "small"
    _health = "/health"

    def __init__(self, folder, *flags):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        argv = [programs.find(_LLAMA_CPP), "--model", gguf(), "--alias", self.model, "--port", port]
        argv += ["--threads", 1, "--parallel", 2, "--ctx-size", 4096, "--embeddings", "--pooling", "mean"]
        super().__init__([*argv, *flags], folder / f"llama-server-{port}.log")


def gguf():
    """The model's weights, as the GGUF file in Ollama's store."""
    store = models.store(model()) / "models"
    manifest = json.loads(next(store.glob("manifests/**/latest")).read_text())
    layer = next(layer for layer in manifest["layers"] if layer["mediaType"].endswith(".model"))
    return store / "blobs" / layer["digest"].replace(":", "-")


def _link_if_large(source, target):
    (os.symlink if os.path.getsize(source) > 1 << 20 else shutil.copy)(source, target)
