"""`fabric batch`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fabric.cli._options import GatewayUrls, RedisUrl
from fabric.cli._print import note
from fabric.errors import InvalidRequest

DAY = 86_400
PRIORITY = -10
TENANT = "default"
MAX_STATUS = 100  # higher ones mean a signal to a shell, and 256 would wrap round to success


def command(
    file: Annotated[
        Path, typer.Argument(metavar="IN", help="JSON lines of requests, or a .csv, .tsv or .parquet table.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            envvar="FABRIC_OUTPUT",
            metavar="OUT",
            help="JSON lines, or for a table a .csv, .tsv or .parquet too.",
        ),
    ],
    prompt: Annotated[
        str | None,
        typer.Option(
            envvar="FABRIC_BATCH_PROMPT", help="What to ask of each row, with {column} for its cells."
        ),
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(envvar="FABRIC_BATCH_SYSTEM", help="A system message for each row, with {column} too."),
    ] = None,
    extra_body: Annotated[
        str | None,
        typer.Option(
            envvar="FABRIC_BATCH_EXTRA_BODY", metavar="JSON", help="More fields for each row's request."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(envvar="FABRIC_MODEL", help="For lines that name none.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(envvar="FABRIC_MAX_TOKENS", min=1, help="For lines that set no limit.")
    ] = None,
    priority: Annotated[
        int, typer.Option(envvar="FABRIC_PRIORITY", help="Other jobs default to 0.")
    ] = PRIORITY,
    tenant: Annotated[str, typer.Option(envvar="FABRIC_TENANT", help="Tenants take turns.")] = TENANT,
    requires: Annotated[
        list[str] | None, typer.Option(envvar="FABRIC_REQUIRES", help="A capability that workers must have.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(envvar="FABRIC_TIMEOUT", help="Seconds for each request, or with --url for them all."),
    ] = DAY,
    window: Annotated[
        int | None,
        typer.Option(envvar="FABRIC_WINDOW", min=1, help="Jobs in flight.  [default: twice the slots]"),
    ] = None,
    retry: Annotated[
        bool, typer.Option(envvar="FABRIC_RETRY", help="Run again the lines that failed in an earlier run.")
    ] = True,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            envvar="FABRIC_BATCH_OVERWRITE",
            help="Replace another batch's output, or an edited table.",
        ),
    ] = False,
    cancel: Annotated[
        bool,
        typer.Option(
            "--cancel",
            envvar="FABRIC_BATCH_CANCEL",
            help="With --url: stop the batch, and collect what is done.",
        ),
    ] = False,
    redis: RedisUrl = None,
    url: GatewayUrls = None,
) -> None:
    """Run a file in OpenAI's batch format, lines of {"prompt": ...}, or a prompt over a table's rows.

    Run it again after an interruption or an edit. The exit status counts the failed lines, up to 100.
    """
    import sqlite3
    import tempfile

    from fabric import service
    from fabric.batch.output import BatchOutput
    from fabric.batch.run import Arguments, CommandRun
    from fabric.sdk.bodies import job_options

    chosen = {"priority": priority, "tenant": tenant, "requires": requires or (), "timeout": timeout}
    options = job_options({**chosen, "preemptible": True, "keep": DAY})
    if url and window:
        raise InvalidRequest("--window (FABRIC_WINDOW) cannot go with --url: the gateway sizes the window")
    if url and tenant != TENANT:
        raise InvalidRequest("--tenant (FABRIC_TENANT) cannot go with --url: the tenant is that of your key")
    if cancel and not url:
        raise InvalidRequest("--cancel needs the batch's --url. Without one, a batch stops with its command")
    arguments = Arguments(
        input=file,
        output=output,
        prompt=prompt,
        system=system,
        extra_body=extra_body,
        model=model,
        max_tokens=max_tokens,
        retry=retry and not cancel,
        overwrite=overwrite,
    )

    async def on_redis(run: CommandRun) -> BatchOutput:
        from fabric.batch.on_redis import RedisBackend
        from fabric.core.session import Session

        async with Session(redis, name="batch") as session:
            return await run.answer(RedisBackend(session, options, window=window, note=note))

    async def on_gateway(run: CommandRun, urls: list[str]) -> BatchOutput:
        from fabric.batch.api import BatchApi
        from fabric.batch.on_gateway import GatewayBackend
        from fabric.sdk.gateways import Gateways
        from fabric.sdk.wire import requires_text

        headers = {"X-Fabric-Requires": requires_text(options.requires)} if options.requires else {}
        if priority != PRIORITY:
            headers["X-Fabric-Priority"] = str(priority)
        if not all(map(str.isprintable, headers.values())):
            raise InvalidRequest("--requires has a control character")
        async with Gateways(urls) as gateways:
            backend = GatewayBackend(
                BatchApi(gateways),
                timeout=timeout,
                headers=headers,
                cancel=cancel,
                overwrite=overwrite,
                note=note,
            )
            return await run.answer(backend)

    try:
        with closing(CommandRun(arguments, note)) as run:
            written = service.run(on_gateway(run, url) if url else on_redis(run))
            run.finish(written)
    except OSError as error:
        what = error.filename or f"Cannot write {arguments.output}, or a file in {tempfile.gettempdir()}"
        raise InvalidRequest(f"{what}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise InvalidRequest(f"Cannot keep the requests in the temporary directory: {error}") from None
    except KeyboardInterrupt:
        note(
            "Detached. The same command attaches again, and with --cancel stops the batch."
            if url
            else "Stopped. The same command goes on from here."
        )
        raise
    tally = written.tally
    for cause in tally.commonest_causes():
        note(cause)
    advice = " The same command tries those again." if tally.failed and arguments.retry else ""
    note(f"{output}: {tally.succeeded} done, {tally.failed} failed.{advice}")
    raise typer.Exit(0 if cancel else min(tally.failed, MAX_STATUS))
