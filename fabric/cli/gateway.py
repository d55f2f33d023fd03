"""`fabric gateway`"""

from typing import Annotated

import typer

from fabric.cli._options import JsonLogs, RedisUrl

FilesUrl = Annotated[
    str | None,
    typer.Option(
        envvar="FABRIC_FILES",
        metavar="URL",
        help="Keep uploads in this folder, or in s3://BUCKET/PREFIX. Default: ~/.local/share/fabric/files.",
    ),
]


def command(
    host: Annotated[str, typer.Option(envvar="FABRIC_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="FABRIC_PORT", help="0 takes any free port.")] = 8080,
    no_auth: Annotated[
        bool,
        typer.Option(
            "--no-auth", envvar="FABRIC_NO_AUTH", help="Listen beyond loopback though there are no keys."
        ),
    ] = False,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(
            envvar="FABRIC_CORS_ORIGIN", metavar="ORIGIN", help="Let its pages call us, or *. Repeatable."
        ),
    ] = None,
    pipeline: Annotated[
        list[str] | None,
        typer.Option(
            envvar="FABRIC_PIPELINE",
            metavar="NAME=MODULE:ATTRIBUTE",
            help="Serve a pipeline as a model. Repeatable.",
        ),
    ] = None,
    processes: Annotated[
        int, typer.Option(envvar="FABRIC_PROCESSES", help="How many, to use more cores.")
    ] = 1,
    max_body: Annotated[
        int, typer.Option(envvar="FABRIC_MAX_BODY", metavar="BYTES", help="The largest request body.")
    ] = 32 * 2**20,
    max_buffered: Annotated[
        int | None,
        typer.Option(
            envvar="FABRIC_MAX_BUFFERED",
            metavar="BYTES",
            help="Request bodies in memory at once. Default: 512 MiB.",
        ),
    ] = None,
    max_connections: Annotated[
        int,
        typer.Option(envvar="FABRIC_MAX_CONNECTIONS", metavar="N", help="Open connections, in each process."),
    ] = 20_000,
    tenant_share: Annotated[
        float,
        typer.Option(
            envvar="FABRIC_TENANT_SHARE",
            metavar="FRACTION",
            help="How much of those two limits one tenant may take.",
        ),
    ] = 0.5,
    idle_timeout: Annotated[
        float,
        typer.Option(
            envvar="FABRIC_IDLE_TIMEOUT", metavar="SECONDS", help="Close a connection that sends no request."
        ),
    ] = 65,
    send_timeout: Annotated[
        float,
        typer.Option(
            envvar="FABRIC_SEND_TIMEOUT",
            metavar="SECONDS",
            help="Close a connection that reads nothing of its reply.",
        ),
    ] = 30,
    keep_alive: Annotated[
        float,
        typer.Option(envvar="FABRIC_KEEP_ALIVE", metavar="SECONDS", help="The longest silence in a stream."),
    ] = 10,
    keep_alive_after: Annotated[
        float,
        typer.Option(
            envvar="FABRIC_KEEP_ALIVE_AFTER",
            metavar="SECONDS",
            help="Begin a running job's stream after this long with no output.",
        ),
    ] = 20,
    keep_alive_queued: Annotated[
        bool,
        typer.Option(
            "--keep-alive-queued", envvar="FABRIC_KEEP_ALIVE_QUEUED", help="Do that for queued jobs too."
        ),
    ] = False,
    grace: Annotated[
        float,
        typer.Option(envvar="FABRIC_GRACE", metavar="SECONDS", help="Time for open requests after SIGTERM."),
    ] = 60,
    no_tenant_metrics: Annotated[
        bool,
        typer.Option(
            "--no-tenant-metrics",
            envvar="FABRIC_NO_TENANT_METRICS",
            help="Keep tenants' usage out of /metrics.",
        ),
    ] = False,
    files: FilesUrl = None,
    max_file: Annotated[
        int, typer.Option(envvar="FABRIC_MAX_FILE", metavar="BYTES", help="The largest uploaded file.")
    ] = 2**30,
    file_quota: Annotated[
        int, typer.Option(envvar="FABRIC_FILE_QUOTA", metavar="BYTES", help="All of one tenant's files.")
    ] = 20 * 2**30,
    file_expiry: Annotated[
        float, typer.Option(envvar="FABRIC_FILE_EXPIRY", metavar="SECONDS", help="How long a file is kept.")
    ] = 30 * 86_400,
    json_logs: JsonLogs = False,
    redis: RedisUrl = None,
) -> None:
    """Serve the fabric over HTTP, to any OpenAI or Anthropic client."""
    from fabric import service
    from fabric.errors import InvalidRequest
    from fabric.gateway import GatewaySettings
    from fabric.gateway.prefork import PreforkServer, serve

    if not 1 <= processes <= 256:
        raise InvalidRequest("--processes must be between 1 and 256")
    settings = GatewaySettings(
        host=host,
        port=port,
        no_auth=no_auth,
        cors_origins=tuple(cors_origin or ()),
        max_body=max_body,
        max_buffered=max_buffered,
        max_connections=max_connections,
        tenant_share=tenant_share,
        idle_timeout=idle_timeout,
        send_timeout=send_timeout,
        keep_alive=keep_alive,
        keep_alive_after=keep_alive_after,
        keep_alive_queued=keep_alive_queued,
        grace=grace,
        tenant_metrics=not no_tenant_metrics,
        pipelines=tuple(pipeline or ()),
        files=files,
        max_file=max_file,
        file_quota=file_quota,
        file_expiry=file_expiry,
    )
    service.log_to_stderr(as_json=json_logs)
    if processes == 1:
        service.run(serve(settings, redis))
    else:
        service.run(PreforkServer(settings, redis, processes, json_logs=json_logs).run())
