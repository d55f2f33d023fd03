"""Where the engines differ: their GET routes, their errors, and the names of their fields."""

import hashlib
from typing import Any

from fabric.testing._http import HOST
from fabric.testing._types import ErrorStatus, Settings

CONTEXT = 1_048_576  # tokens: what the engine reports, though it enforces no limit
_OWNERS = {"llama.cpp": "llamacpp", "ollama": "library", "fastdeploy": "FastDeploy", "openai": "system"}


def pages(engine: Settings) -> dict[str, object]:
    """The replies to GET, by route."""
    owner = _OWNERS.get(engine.kind, engine.kind)
    models = [
        {"id": name, "object": "model", "created": 0, "owned_by": owner, **_model_details(engine, name)}
        for name in engine.models
    ]
    return {"/v1/models": {"object": "list", "data": models}, **_own_pages(engine)}


def _weights(engine: Settings) -> str:
    return engine.weights or "simulated"


def _digest(engine: Settings) -> str:
    return hashlib.sha256(_weights(engine).encode()).hexdigest()


def _model_details(engine: Settings, name: str) -> dict[str, object]:
    match engine.kind:
        case "vllm":
            return {"root": _weights(engine), "parent": None, "max_model_len": CONTEXT}
        case "sglang":  # its `root` is only the served name again
            return {"root": name, "parent": None, "max_model_len": CONTEXT}
        case "llama.cpp":
            size = int(_digest(engine)[:8], 16)
            shape = {"vocab_type": 2, "n_vocab": 49152, "n_ctx_train": CONTEXT, "n_embd": 576}
            return {"meta": shape | {"n_params": size, "size": size}}
        case _:
            return {}


def _own_pages(engine: Settings) -> dict[str, object]:
    match engine.kind:
        case "vllm":
            return {
                "/health": {},
                "/version": {"version": "0.11.0"},
                "/is_sleeping": {"is_sleeping": engine.sleeping},
            }
        case "sglang":
            first = next(iter(engine.models), "")
            model = {"model_path": _weights(engine), "served_model_name": first, "is_generation": True}
            server = model | {
                "host": HOST,
                "port": engine.port,
                "tp_size": engine.tp_size,
                "dp_size": 1,
                "disaggregation_mode": "null" if engine.role == "mixed" else engine.role,
                "disaggregation_bootstrap_port": engine.link_port or 8998,
                "disaggregation_transfer_backend": "mooncake",
                "internal_states": [{"effective_max_running_requests_per_dp": engine.slots}],
            }
            return {
                "/health": {},
                "/health_generate": {},
                **dict.fromkeys(("/server_info", "/get_server_info"), server),
                **dict.fromkeys(("/model_info", "/get_model_info"), model),
            }
        case "llama.cpp":
            props = {
                "total_slots": engine.slots,
                "build_info": "b1",
                "model_path": f"{_weights(engine)}.gguf",
            }
            return {"/health": {"status": "ok"}, "/props": props}
        case "ollama":
            digest = {"digest": _digest(engine)}
            return {
                "/": "Ollama is running",
                "/api/version": {"version": "0.24.0"},
                "/api/tags": {"models": [{"name": name, "model": name, **digest} for name in engine.models]},
                "/api/ps": {"models": [{"name": name, "model": name, **digest} for name in engine.loaded]},
            }
        case "fastdeploy":
            return {"/health": {}}
        case "openai":
            return {}


def unhealthy_status(engine: Settings) -> int:
    return 404 if engine.kind == "fastdeploy" else 503


def error_body(message: str, status: int) -> dict[str, object]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def ends_errors_with_done(engine: Settings) -> bool:
    return engine.kind in ("vllm", "sglang", "fastdeploy")


def token_limit(engine: Settings, body: dict[str, Any]) -> int | None:
    limit = body.get("max_tokens")
    if engine.kind != "ollama" and body.get("max_completion_tokens") is not None:
        limit = body["max_completion_tokens"]
    if limit is not None and not (isinstance(limit, int) and limit >= max(body.get("min_tokens") or 1, 1)):
        raise ErrorStatus("max_tokens must be an integer, at least 1 and at least min_tokens")
    return 1 if engine.role == "prefill" and engine.kind != "vllm" else limit  # these limit themselves


def reasoning_field(engine: Settings) -> str:
    return "reasoning" if engine.kind in ("vllm", "ollama") else "reasoning_content"


def stop_field(engine: Settings) -> str | None:
    """The field of a choice that names the stop string which ended it."""
    return {"vllm": "stop_reason", "sglang": "matched_stop"}.get(engine.kind)
