"""Installs each peer in the user's cache, apart from the project, and puts a system before some engines."""

import asyncio
import contextlib
import json
import subprocess
import sys
from dataclasses import dataclass

from benchmarks.load import API_KEY, Wire, is_whole
from fabric.bench.load import sample
from fabric.local import cache, programs
from fabric.local.console import say
from fabric.local.server import HOST
from tests.support import eventually, free_port

NAMES = ["fabric", "nginx", "vllm-router", "sglang-router", "litellm"]
_NGINX = programs.Package("nginx", "nginx >=1.22")
_PINS = {
    "vllm-router": "vllm-router==0.1.17",
    "sglang-router": "sglang-router==0.3.2",
    "litellm": "litellm[proxy]==1.108.22",
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}


def install(name):
    """The path of nginx, or of the folder that holds a Python peer's programs."""
    if name == "nginx":
        return programs.find(_NGINX)

    def build(folder):
        say(f"Fetching {_PINS[name]} into {folder}")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", _PINS[name]], check=True)

    return cache.entry(f"peers/{name}-{_PINS[name].partition('==')[2]}", build) / "bin"


def version(name):
    if name == "nginx":
        return subprocess.run([install(name), "-v"], capture_output=True, text=True).stderr.split()[-1]
    return _PINS[name]


@dataclass
class Front:
    wire: Wire
    processes: dict
    """All that stands between the caller and the engines, by name."""


@contextlib.asynccontextmanager
async def front(rig, name, engines, *, policy="round_robin"):
    """`policy` is for the two routers. nginx uses least_conn, and the others their defaults."""
    port = free_port()
    if name == "direct":
        port, processes = engines[0].settings.port, {}
    elif name == "fabric":
        processes = {f"worker-{engine.settings.name}": rig.serve(engine) for engine in engines}
        processes |= {"redis": rig.redis, "gateway": rig.gateway(port=port)}
    else:
        start = {"nginx": _nginx, "litellm": _litellm}.get(name, _router)
        processes = {name: rig.process(*start(rig.folder, name, port, engines, policy), env=_OFFLINE)}

    async def reaches_every_engine():
        for process in processes.values():
            assert process.running, process.log[-2000:]
        timings = await asyncio.gather(*(sample(wire, f"{i} ready?" * 9, 2) for i in range(2 * len(engines))))
        return all(is_whole(t.text, 2) for t in timings) and all(e.stats().finished for e in engines)

    with Wire(port) as wire:
        await eventually(reaches_every_engine)
        yield Front(wire, processes)


def _router(folder, name, port, engines, policy):
    return [
        *(install(name) / "python", "-m", f"{name.replace('-', '_')}.launch_router"),
        *("--host", HOST, "--port", port, "--prometheus-host", HOST, "--prometheus-port", free_port()),
        *("--log-level", "error", "--policy", policy, "--worker-urls", *(engine.url for engine in engines)),
    ]


def _nginx(folder, name, port, engines, policy):
    servers = " ".join(f"server {HOST}:{engine.settings.port};" for engine in engines)
    spools = " ".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config = f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {{ worker_connections 16384; }}
        http {{
            access_log off; keepalive_requests 100000000; client_body_buffer_size 1m; {spools}
            upstream engines {{ least_conn; {servers} keepalive 1024; keepalive_requests 100000000; }}
            server {{
                listen {HOST}:{port} backlog=4096;
                location / {{
                    proxy_pass http://engines;
                    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
                }}
            }}
        }}
    """
    (folder / "nginx.conf").write_text(config)
    return [install(name), "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]


def _litellm(folder, name, port, engines, policy):
    routes = [
        {"model": "hosted_vllm/m", "api_base": f"{engine.url}/v1", "api_key": "none"} for engine in engines
    ]
    config = {
        "model_list": [{"model_name": "m", "litellm_params": route} for route in routes],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": API_KEY},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    return [install(name) / "litellm", "--config", folder / "litellm.yaml", "--host", HOST, "--port", port]
