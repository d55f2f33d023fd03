"""`fabric jobs`"""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import typer

from fabric.cli._ask import ask
from fabric.cli._options import AsJson, RedisUrl
from fabric.cli._print import Line, duration, note, paragraphs, print_json, print_lines, table
from fabric.errors import InvalidRequest
from fabric.jobs import JobStatus, State

command = typer.Typer(help="List, show, cancel and retry jobs.")

JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id.")]


@command.command("list")
def list_jobs(
    state: Annotated[
        State | None, typer.Option(envvar="FABRIC_STATE", case_sensitive=False, help="Only these.")
    ] = None,
    limit: Annotated[
        int, typer.Option(envvar="FABRIC_LIMIT", min=1, max=100_000, metavar="N", help="At most this many.")
    ] = 100,
    as_json: AsJson = False,
    redis: RedisUrl = None,
) -> None:
    """List unfinished and kept jobs, the latest first."""
    jobs = ask(redis, lambda session: session.jobs(state=state, limit=limit))
    if as_json:
        print_json(jobs)
    elif jobs:
        print_lines(table([_row(job) for job in jobs]))
    else:
        note(f"There are no {state} jobs." if state else "There are no jobs.")
    if len(jobs) == limit:
        note(f"There may be more than these {limit}. Raise --limit to see them.")


@command.command()
def show(job: JobId, as_json: AsJson = False, redis: RedisUrl = None) -> None:
    """Tell a job's story: its wait, where it ran, why it moved, how it ended."""
    status = ask(redis, lambda session: session.status(job))
    if as_json:
        print_json(status)
    else:
        print_lines(
            paragraphs(_facts(status), [Line(f"{when:>10}  {what}") for when, what in _story(status)])
        )


@command.command()
def cancel(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="A job's id.")] = None,
    tenant: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Cancel all of this tenant's jobs, and delete its kept results."),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What its readers are told.")] = "",
    as_json: AsJson = False,
    redis: RedisUrl = None,
) -> None:
    """Cancel a job, or all of a tenant's. A single job that has ended stays as it is."""
    if job is not None and tenant is None:
        _cancel_job(job, reason, as_json, redis)
    elif job is None and tenant is not None:
        _cancel_tenant(tenant, reason, as_json, redis)
    else:
        raise InvalidRequest("Give either a job's id or --tenant.")


def _cancel_tenant(tenant: str, reason: str, as_json: bool, redis: str | None) -> None:
    cancelled, deleted = ask(redis, lambda session: session.cancel_tenant(tenant, reason))
    if as_json:
        print_json({"tenant": tenant, "cancelled": cancelled, "deleted": deleted})
    else:
        typer.echo(f"Cancelled {cancelled:,} unfinished job(s), and deleted {deleted:,} finished one(s).")


def _cancel_job(job: str, reason: str, as_json: bool, redis: str | None) -> None:
    status = ask(redis, lambda session: session.cancel(job, reason))
    if as_json:
        print_json(status)
    else:
        ended = "is" if status.state == "cancelled" else "had already ended:"
        typer.echo(f"{status.id} {ended} {status.state}.")


@command.command()
def retry(job: JobId, as_json: AsJson = False, redis: RedisUrl = None) -> None:
    """Submit a failed or cancelled job again, and print the new job's id."""
    new = ask(redis, lambda session: session.retry(job))
    if as_json:
        print_json({"id": new})
    else:
        typer.echo(new)


def _row(job: JobStatus) -> dict[str, object]:
    return {
        "JOB": job.id,
        "STATE": job.state,
        "MODEL": job.model,
        "TENANT": job.tenant,
        "PRIORITY": job.priority,
        "SUBMITTED": _clock(job.submitted),
        "ATTEMPTS": job.attempts,
        "WORKER": job.worker,
        "NOTE": f"waiting for {job.waiting_for}" if job.waiting_for else job.reason,
    }


def _facts(job: JobStatus) -> list[Line]:
    facts = {
        "state": f"{job.state} ({job.code})" if job.state == "failed" else job.state,
        "model": job.model,
        "route": job.route,
        "kind": f"{'detached' if job.detached else 'attached'}, {'' if job.streamed else 'not '}streamed",
        "tenant": job.tenant,
        "priority": str(job.priority),
        "requires": ", ".join(job.requires),
        "submitted": _clock(job.submitted),
        "attempts": str(job.attempts),
    }
    return [Line(job.id, bold=True), *(Line(f"{name:>10}  {fact}") for name, fact in facts.items() if fact)]


def _story(job: JobStatus) -> Iterator[tuple[str, str]]:
    """What happened, each with the time since the job was submitted if Redis recorded it."""

    def at(moment: float) -> str:
        return f"+{duration(moment - job.submitted)}"

    if job.started:
        yield at(job.started), f"Waited {duration(job.started - job.submitted)} for a worker."
    verb, place = "Started", ""
    for attempt in job.setbacks:
        yield at(attempt.began), f"{verb} on {attempt.worker}{place}."
        yield at(attempt.ended), f"Left {attempt.worker}: {attempt.reason}"
        verb, place = (
            ("Continued", f" from byte {attempt.delivered:,}") if attempt.delivered else ("Restarted", "")
        )
    if job.began and (not job.setbacks or job.began > job.setbacks[-1].began):
        yield at(job.began), f"{verb} on {job.worker}{place}."
    if job.ended:
        yield at(job.ended), f"{job.state.capitalize()}: {job.reason}" if job.reason else "Done."
    else:
        yield (
            "now",
            f"Waiting for {job.waiting_for}." if job.state == "queued" else f"Running on {job.worker}.",
        )


def _clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S}"
