"""Checks an engine with the worker's own client: what it is, its health, and what answers it can resume."""

from collections.abc import AsyncIterator

from fabric.doctor import Finding
from fabric.errors import EngineError
from fabric.fleet import find_model
from fabric.worker.engine.engine import Engine


async def check(engine: Engine, model: str | None) -> AsyncIterator[Finding]:
    try:
        description = await engine.describe()
    except EngineError as error:
        yield Finding("fail", f"{str(error).rstrip('.')}. No worker can join it like this.")
        return

    if description.models:
        models = ", ".join(description.models)
        yield Finding(
            "ok", f"The engine at {engine.address} ({description.provider.name}) serves {models:.500}."
        )
    else:
        advice = (
            "Check the URL and load one; for a service that is no LLM, give the worker --model and --route."
        )
        yield Finding("warn", f"The engine at {engine.address} lists no models. {advice}")

    if not await engine.check():
        yield Finding("fail", "It fails its health check. See its log, or give the worker a --health-path.")
        return
    yield Finding("ok", "It passes its health check.")

    if description.slots:
        yield Finding("ok", f"It runs {description.slots} request(s) at once.")
    else:
        assumed = f"so a worker assumes {description.provider.assumed_slots}"
        yield Finding(
            "warn", f"It does not tell how many requests it runs at once, {assumed}. Set --capacity."
        )

    if model and (listed := find_model(model, description.models)):
        yield await _resumption(engine, listed)
    elif model:
        yield Finding("fail", f"It does not list the model {model}. Load it, or check the name.")
    elif loaded := [name for name, info in description.models.items() if info.loaded]:
        for name in loaded:
            yield await _resumption(engine, name)
    elif description.models:
        yield Finding(
            "warn", "Failover was not checked, since that would load a model. Name one with --model."
        )


async def _resumption(engine: Engine, model: str) -> Finding:
    await engine.probe(model)
    support = engine.resumes(model)
    kinds = [
        kind if how == "yes" else f"{kind} (best effort)"
        for kind, how in support.items()
        if how in ("yes", "best-effort")
    ]
    if "yes" in (support["text"], support["token_ids"]):
        return Finding("ok", f"{model} can take over an answer in mid-stream: {', '.join(kinds)}.")
    if support["text"] == "unknown":
        return Finding("warn", f"{model} did not answer the failover probe. See the engine's log.")
    advice = "Use hold=true for sampled answers that must survive a failover."
    return Finding("warn", f"{model} cannot continue a partial answer. {advice}")
