"""Describes the public surface of whichever `fabric` is importable: a release's, or today's.

A surface maps each name to facts about it, one word each. A later release may add names and facts.
"""

import dis
import inspect
import json
import re
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import fabric
import fabric.cli
import fabric.jobs
import fabric.pipeline
import fabric.testing

_PROTOCOLS = {"__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__"}
# Users get these from the SDK and never construct one, so a constructor may gain a required argument.
_RETURNED = {"AsyncByteStream", "AsyncJob", "AsyncStream", "ByteStream", "Chunk", "Job", "Stream"}
_MESSAGES = [{"role": "user", "content": "Hello"}]
_POSTS = {
    "/v1/chat/completions": {"messages": _MESSAGES, "stream": True},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hi"]},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": _MESSAGES, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": _MESSAGES},
    "/v1/audio/speech": {"input": "Hello", "voice": "alloy"},
}
_SIMULATED = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_FORM = (
    b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n'
    b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\nRIFF\r\n--x--\r\n'
)


def lost(released, current):
    """What worked with the release and would not now."""
    problems = []
    for name, facts in released.items():
        if name not in current:
            problems.append(f"{name} is gone")
            continue
        problems += [
            f"{name} lost {fact}" for fact in facts if fact not in current[name] and not _needs(fact)
        ]
        problems += [f"{name} now {fact}" for fact in current[name] if fact not in facts and _needs(fact)]
    return problems


def _needs(fact):
    """A required argument is the one kind of fact that may go, and may not be added."""
    return fact.startswith("needs:")


def python_names():
    """Every exported name, with its attributes and parameters, and the keywords that pass as `**`."""
    names = {
        "job options": fabric.jobs.JobOptions.__struct_fields__,
        "simulated engine settings": fabric.testing.SimulatedEngine().settings.__struct_fields__,
    }
    for module in fabric, fabric.pipeline, fabric.testing:
        for name in module.__all__:
            path, thing = f"{module.__name__}.{name}", getattr(module, name)
            names[path] = [fact for fact in _parameters(thing) if fact[-1] == "=" or name not in _RETURNED]
            if inspect.isclass(thing):
                names[path] += _class_facts(thing)
                for attribute, member in inspect.getmembers(thing, inspect.isfunction):
                    if not attribute.startswith("_"):
                        names[f"{path}.{attribute}"] = _parameters(member)
    return {name: list(facts) for name, facts in names.items()}


def _parameters(function):
    """`0:prompt` may be passed first, `model=` by keyword, and `**` takes any keyword."""
    try:
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    except ValueError:  # a class with a built-in constructor
        return []
    facts = ["async"] if inspect.iscoroutinefunction(function) else []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.append("*" if parameter.kind is parameter.VAR_POSITIONAL else "**")
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts.append(f"{position}:{parameter.name}")
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            facts.append(f"{parameter.name}=")
        if parameter.default is parameter.empty:
            facts.append(f"needs:{parameter.name}")
    return facts


def _class_facts(cls):
    """Its attributes, those that `__init__` sets included. For an error, also its code and its bases."""
    attributes = set()
    for base in (base for base in cls.__mro__ if base.__module__.startswith("fabric")):
        attributes |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")):
            attributes |= {step.argval for step in dis.get_instructions(init) if step.opname == "STORE_ATTR"}
    facts = [f".{name}" for name in sorted(attributes) if name in _PROTOCOLS or not name.startswith("_")]
    if issubclass(cls, Exception):
        facts += [f"code:{cls.code}", *(f"is:{base.__name__}" for base in cls.__mro__[1:-3])]
    return facts


def commands():
    """Every command with its arguments and flags, each flag's variable, and the other variables."""
    found = dict(_commands("fabric", fabric.cli.program()))
    of_flags = {fact.partition("=$")[2] for facts in found.values() for fact in facts}
    source = "".join(path.read_text() for path in Path(fabric.__file__).parent.rglob("*.py"))
    return found | {"variables": sorted(set(re.findall(r'"(FABRIC_[A-Z_]+)"', source)) | of_flags - {""})}


def _commands(path, command):
    options = [param for param in command.params if param.param_type_name == "option"]
    arguments = [param for param in command.params if param not in options]
    facts = [f"argument-{place}" for place in range(len(arguments))]
    facts += [f"needs:argument-{place}" for place, argument in enumerate(arguments) if argument.required]
    for option in options:
        variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
        facts += [flag if option.is_flag else f"{flag}=VALUE" for flag in option.opts + option.secondary_opts]
        facts += [f"{option.opts[0]}=${variable}" for variable in variables]
        facts += [f"needs:{option.opts[0]}"] * option.required
    yield path, facts
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{path} {name}", subcommand)


def http(gateway, key, engine, worker_metrics):
    """Calls every route of a gateway that serves `m` and the pipeline `chain`, then reads the metrics."""
    routes = {}
    for route in *_POSTS, "/v1/audio/transcriptions":
        if route not in _SIMULATED:
            engine.reply("{}", route=route)

    def call(method, route, body=None, headers=(), id=""):
        url = gateway + route.replace("{id}", id)
        status, received, content = fetch(method, url, body, {"X-Api-Key": key, **dict(headers)})
        facts = routes[f"{method} {route}"] = [str(status), received.get_content_type()]
        facts += sorted(name.lower() for name in received if name.lower().startswith("x-fabric-"))
        if received.get_content_type() == "application/json" and route == "/v1/jobs/{id}":
            facts += [f".{field}" for field in json.loads(content)]
        return received

    call("POST", "/v1/chat/completions", {"model": "chain", "messages": _MESSAGES, "stream": True})
    for route, body in _POSTS.items():
        call("POST", route, {"model": "m", **body})
    call("POST", "/v1/audio/transcriptions", _FORM, {"Content-Type": "multipart/form-data; boundary=x"})
    kept = call("POST", "/v1/completions", {"model": "m", "prompt": "Hello"}, {"X-Fabric-Detach": "true"})
    for method, route in (
        ("GET", "/v1/jobs/{id}"),
        ("GET", "/v1/jobs/{id}/stream"),
        ("DELETE", "/v1/jobs/{id}"),
    ):
        call(method, route, id=kept["X-Fabric-Job-Id"])
    for route in "/v1/models", "/v1/models/{id}", "/no-such-route":
        call("GET", route, id="m")
    for route in "/health", "/ready", "/metrics":
        call("GET", route)
        call("HEAD", route)
    return routes | _metrics("gateway", f"{gateway}/metrics") | _metrics("worker", worker_metrics)


def _metrics(process, url):
    metrics = {}
    for family in text_string_to_metric_families(fetch("GET", url)[2].decode()):
        if family.name.startswith("fabric_") and not family.name.endswith("_created"):
            labels = {label for sample in family.samples for label in sample.labels}
            metrics[f"{process} metric {family.name}"] = [family.type, *sorted(labels)]
    return metrics


def fetch(method, url, body=None, headers=()):
    """The status, headers and body of the reply, whatever its status."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json", **dict(headers)}
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method), timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers, reply.read()
