"""`fabric batch`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fabric.cli._options import RedisUrl
from fabric.cli._print import note
from fabric.errors import InvalidRequest

DAY = 86_400
MAX_STATUS = 100  # higher ones mean a signal to a shell, and 256 would wrap round to success


def command(
    file: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="One request on each line.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", envvar="FABRIC_OUTPUT", metavar="OUT.jsonl", help="One line for each."
        ),
    ],
    model: Annotated[
        str | None, typer.Option(envvar="FABRIC_MODEL", help="For lines that name none.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(envvar="FABRIC_MAX_TOKENS", min=1, help="For lines that set no limit.")
    ] = None,
    priority: Annotated[int, typer.Option(envvar="FABRIC_PRIORITY", help="Other jobs default to 0.")] = -10,
    tenant: Annotated[str, typer.Option(envvar="FABRIC_TENANT", help="Tenants take turns.")] = "default",
    requires: Annotated[
        list[str] | None, typer.Option(envvar="FABRIC_REQUIRES", help="A capability that workers must have.")
    ] = None,
    timeout: Annotated[float, typer.Option(envvar="FABRIC_TIMEOUT", help="Seconds for each request.")] = DAY,
    window: Annotated[
        int | None,
        typer.Option(envvar="FABRIC_WINDOW", min=1, help="Jobs in flight.  [default: twice the slots]"),
    ] = None,
    retry: Annotated[
        bool, typer.Option(envvar="FABRIC_RETRY", help="Run again the lines that failed in an earlier run.")
    ] = True,
    redis: RedisUrl = None,
) -> None:
    """Run a file in OpenAI's batch format, or with lines of {"prompt": ...}.

    Run it again to go on after an interruption. The exit status counts the failed lines, up to 100.
    """
    from fabric import service
    from fabric.batch.output import BatchOutput
    from fabric.batch.run import run
    from fabric.batch.source import BatchInput
    from fabric.core.session import Session
    from fabric.sdk.bodies import job_options

    chosen = {"priority": priority, "tenant": tenant, "requires": requires or (), "timeout": timeout}
    options = job_options({**chosen, "preemptible": True, "keep": DAY})

    async def main(source: BatchInput) -> BatchOutput:
        async with Session(redis, name="batch") as session:
            return await run(session, source, output, options, window=window, retry=retry, warn=note)

    try:
        if output.exists() and output.samefile(file):
            raise InvalidRequest(f"{output} is the input. Choose another --output")
        with closing(BatchInput(file, model=model, max_tokens=max_tokens, complain=note)) as source:
            written = service.run(main(source))
    except OSError as error:
        raise InvalidRequest(f"{error.filename or 'Cannot write'}: {error.strerror}") from None
    except KeyboardInterrupt:
        note("Stopped. The same command goes on from here.")
        raise
    advice = " The same command tries those again." if written.failed and retry else ""
    note(f"{output}: {written.succeeded} done, {written.failed} failed.{advice}")
    raise typer.Exit(min(written.failed, MAX_STATUS))
