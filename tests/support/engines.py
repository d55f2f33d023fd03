"""Real LLM servers, on the model that `fabric demo` uses."""

import json
import os
import shutil
import subprocess
import urllib.request

import psutil

from fabric.local import models, ollama, programs
from tests.support import venvs
from tests.support.model import model
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.waiting import until

_START_TIMEOUT = 600  # SGLang takes about a minute on an idle machine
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
        until(self._healthy, timeout=_START_TIMEOUT)

    def kill(self):
        self.close()

    def _healthy(self):
        assert self.running, f"{self.log_path.stem} ended:\n{self.log[-3000:]}"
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


class ReasoningLlamaServer(LlamaServer):
    """Has the template of `Vllm` and `Sglang`, so its parsers split out `<think>` and `<tool_call>`."""

    def __init__(self, folder, *flags):
        template = ["--jinja", "--chat-template-file", venvs.THINK_TEMPLATE]
        super().__init__(folder, *template, "--reasoning-format", "deepseek", *flags)


class Vllm(_RealEngine):
    """The official release, with a CPU worker in place of its kernels, and reasoning and tool parsers.

    `cpu/vllm/plain_scripts.py` says how a prompt chooses the answer. `env` may set WORD and STEP_DELAY.
    """

    model = "small"
    _health = "/health"

    def __init__(self, folder, *flags, env=None):
        bin_, port = venvs.install("vllm"), free_port()
        self.url = f"http://127.0.0.1:{port}"
        argv = [bin_ / "vllm", "serve", venvs.tagged_model(bin_ / "python"), *_shared_flags(port)]
        argv += ["--max-model-len", 2048, "--enforce-eager"]
        argv += ["--tool-call-parser", "hermes", "--enable-auto-tool-choice"]
        settings = _shared_env("vllm") | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        settings |= {name: str(value) for name, value in (env or {}).items()}
        super().__init__([*argv, *flags], folder / f"vllm-{port}.log", settings)


class Sglang(_RealEngine):
    """The official release on PyTorch's CPU operators, with reasoning and tool parsers.

    On the CPU, a sampled request with a seed crashes it.
    """

    model = "small"
    _health = "/health"

    def __init__(self, folder, *flags):
        python, port = venvs.install("sglang") / "python", free_port()
        self.url = f"http://127.0.0.1:{port}"
        argv = [python, "-m", "sglang.launch_server", "--model-path", venvs.tagged_model(python)]
        argv += [*_shared_flags(port), "--nccl-port", free_port(), "--tool-call-parser", "qwen"]
        argv += ["--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"]
        argv += ["--context-length", 2048, "--max-total-tokens", 8192, "--max-running-requests", 8]
        argv += ["--disable-overlap-schedule", "--sleep-on-idle"]  # or its idle scheduler spins on a core
        settings = _shared_env("sglang") | {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}
        settings |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
        super().__init__([*argv, *flags], folder / f"sglang-{port}.log", settings)


def _shared_flags(port):
    """vLLM and SGLang spell these alike."""
    address = ["--host", "127.0.0.1", "--port", port]
    return [*address, "--served-model-name", "small", "--dtype", "float32", "--reasoning-parser", "qwen3"]


def _shared_env(engine):
    return {"PYTHONPATH": str(venvs.RECIPES / engine), "OMP_NUM_THREADS": "1", "DO_NOT_TRACK": "1"}


def gguf():
    """The model's weights, as the GGUF file in Ollama's store."""
    store = models.store(model()) / "models"
    manifest = json.loads(next(store.glob("manifests/**/latest")).read_text())
    layer = next(layer for layer in manifest["layers"] if layer["mediaType"].endswith(".model"))
    return store / "blobs" / layer["digest"].replace(":", "-")


def _link_if_large(source, target):
    (os.symlink if os.path.getsize(source) > 1 << 20 else shutil.copy)(source, target)
