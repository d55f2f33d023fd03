"""`fabric worker`"""

import asyncio
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fabric import service
from fabric.cli._options import JsonLogs, RedisUrl, headers_by_line

if TYPE_CHECKING:
    from fabric.worker import Worker


def _flag(name: str, metavar: str, help: str, default: object = None, **limits: Any) -> Any:
    """A worker's setting. It is None unless given, so that a file or the settings' default can fill it."""
    return typer.Option(
        f"--{name}",
        envvar=f"FABRIC_{name.upper().replace('-', '_')}",
        metavar=metavar,
        help=help if default is None else f"{help}  [default: {default}]",
        **limits,
    )


Text = str | None
Texts = list[str] | None
Count = int | None
Seconds = float | None


def command(
    context: typer.Context,
    engine: Annotated[Text, _flag("engine", "URL", "The LLM server, or any HTTP service.")] = None,
    name: Annotated[Text, _flag("name", "TEXT", "A label for this worker.", "host:port")] = None,
    capacity: Annotated[Count, _flag("capacity", "N", "Jobs at once.", "the engine's slots")] = None,
    model: Annotated[Texts, _flag("model", "NAME[=ENGINE_NAME]", "Serve only these. Repeatable.")] = None,
    shard: Annotated[Count, _flag("shard", "N", "The shard to join.", 0)] = None,
    capability: Annotated[Texts, _flag("capability", "TEXT", "What jobs may require. Repeatable.")] = None,
    header: Annotated[
        Texts, _flag("header", "'K: V'", "Sent with each call to the engine. Repeatable.")
    ] = None,
    route: Annotated[Texts, _flag("route", "PATH", "Another route that jobs may call. Repeatable.")] = None,
    role: Annotated[Text, _flag("role", "mixed|prefill|decode", "Its part in a pair.", "mixed")] = None,
    peer: Annotated[Texts, _flag("peer", "KEY=VALUE", "What the other half of a pair must know.")] = None,
    exec: Annotated[Text, _flag("exec", "COMMAND", "Start the engine, and keep it running.")] = None,
    restart_after: Annotated[
        Seconds, _flag("restart-after", "S", "Restart it if unhealthy and idle this long.", 30)
    ] = None,
    start_timeout: Annotated[
        Seconds, _flag("start-timeout", "S", "Or if it loads for this long.", 1800)
    ] = None,
    continuation: Annotated[
        Text, _flag("continuation", "auto|on|off", "Whether the engine continues a partial answer.", "auto")
    ] = None,
    weights: Annotated[
        list[str] | None,
        _flag("weights", "[MODEL=]NAME", "Names the weights. Answers move only between equal ones."),
    ] = None,
    health_path: Annotated[Text, _flag("health-path", "PATH", "Answers 200 when healthy.")] = None,
    health_interval: Annotated[
        Seconds, _flag("health-interval", "S", "Between checks; 0 for none.", 1)
    ] = None,
    unhealthy_after: Annotated[
        Count, _flag("unhealthy-after", "N", "Failed checks to leave service.", 3)
    ] = None,
    healthy_after: Annotated[Count, _flag("healthy-after", "N", "Good checks to return.", 2)] = None,
    max_failures: Annotated[
        Count, _flag("max-failures", "N", "Failed jobs in a row that eject a model.", 10)
    ] = None,
    first_token_timeout: Annotated[
        Seconds, _flag("first-token-timeout", "S", "Silence before a stream's first token.", 300)
    ] = None,
    token_timeout: Annotated[Seconds, _flag("token-timeout", "S", "Silence after that.", 120)] = None,
    max_output: Annotated[Count, _flag("max-output", "BYTES", "Of one job.", "256 MiB")] = None,
    max_token_delay: Annotated[
        Seconds,
        _flag("max-token-delay", "S", "How long tokens may gather when there are many streams.", 0.05),
    ] = None,
    heartbeat: Annotated[Seconds, _flag("heartbeat", "S", "Between heartbeats.", 1)] = None,
    heartbeat_ttl: Annotated[Seconds, _flag("heartbeat-ttl", "S", "Silence that counts as death.", 5)] = None,
    grace: Annotated[Seconds, _flag("grace", "S", "To finish jobs after SIGTERM.", 60)] = None,
    config: Annotated[
        Path | None, _flag("config", "FILE.toml", "A [[worker]] table for each engine.")
    ] = None,
    metrics_port: Annotated[
        Count, _flag("metrics-port", "PORT", "Serve Prometheus metrics.", min=1, max=65535)
    ] = None,
    metrics_host: Annotated[str, _flag("metrics-host", "HOST", "Where to serve them.")] = "127.0.0.1",
    json_logs: JsonLogs = False,
    redis: RedisUrl = None,
) -> None:
    """Put an engine on the fabric. SIGTERM or Ctrl-C drains it; a second one stops it at once."""
    from prometheus_client import CollectorRegistry

    from fabric.metrics import JobMetrics
    from fabric.worker import Worker, WorkerSettings, metrics
    from fabric.worker.settings import read_config

    params = context.params | {"header": headers_by_line(context, header)}
    given = {key: value for key, value in params.items() if value not in (None, (), [])}
    flags = {key: given[key] for key in WorkerSettings.__struct_fields__ if key in given}
    fleet = read_config(config, flags) if config else [WorkerSettings.parse(flags)]
    registry = CollectorRegistry()
    instruments = None if metrics_port is None else JobMetrics(registry)
    workers = [Worker(settings, redis, instruments) for settings in fleet]
    if metrics_port is not None:
        metrics.serve(registry, workers, metrics_host, metrics_port)
    service.log_to_stderr(as_json=json_logs)
    service.run(_run(workers))


async def _run(workers: list["Worker"]) -> None:
    def stop() -> None:
        for worker in workers:
            worker.stop()

    if sys.platform != "win32":
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
    await asyncio.gather(*(worker.run() for worker in workers))
