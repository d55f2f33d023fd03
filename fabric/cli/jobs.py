"""`fabric jobs`"""

import collections
from collections.abc import Iterator
from typing import Annotated

import typer

from fabric.cli._ask import ask
from fabric.cli._options import AsJson, GatewayUrls, RedisUrl
from fabric.cli._print import Line, clock, duration, note, paragraphs, print_json, print_lines, table
from fabric.cli._when import past
from fabric.core.admin import Reason
from fabric.core.job_search import JobFilter
from fabric.errors import InvalidRequest
from fabric.jobs import JobStatus, State

command = typer.Typer(help="List, show, cancel, retry and move jobs.")

JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id.")]


@command.command("list")
def list_jobs(
    state: Annotated[
        State | None, typer.Option(envvar="FABRIC_STATE", case_sensitive=False, help="Only these.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only for this model or model name.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Leave out those that ended before, such as 15m or 2026-03-01."),
    ] = None,
    kept: Annotated[bool, typer.Option("--kept", help="Leave out those that only the history has.")] = False,
    limit: Annotated[
        int, typer.Option(envvar="FABRIC_LIMIT", min=1, max=100_000, metavar="N", help="At most this many.")
    ] = 100,
    as_json: AsJson = False,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """List unfinished jobs and those that ended lately, the latest first."""
    wanted = JobFilter(
        state, tenant, model, 0 if since is None else past(since).timestamp(), kept or None, limit
    )
    jobs = ask(url, redis, lambda admin: admin.jobs(wanted))
    if as_json:
        print_json(jobs)
    elif jobs:
        print_lines(table([_row(job) for job in jobs]))
    else:
        note(
            f"There are no {state or 'such'} jobs."
            if wanted != JobFilter(limit=limit)
            else "There are no jobs."
        )
    if len(jobs) == limit:
        note(f"There may be more than these {limit}. Raise --limit to see them.")


@command.command()
def show(job: JobId, as_json: AsJson = False, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Tell a job's story: its wait, where it ran, why it moved, how it ended."""
    status = ask(url, redis, lambda admin: admin.job(job))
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
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Cancel a job, or all of a tenant's. A single job that has ended stays as it is."""
    if job is not None and tenant is None:
        status = ask(url, redis, lambda admin: admin.cancel(job, Reason(reason)))
        ended = "is" if status.state == "cancelled" else "had already ended:"
        _report(status, f"{status.id} {ended} {status.state}.", as_json)
    elif job is None and tenant is not None:
        jobs = ask(url, redis, lambda admin: admin.cancel_tenant(tenant, Reason(reason)))
        text = (
            f"Cancelled {jobs.cancelled:,} unfinished job(s), and deleted {jobs.deleted:,} finished one(s)."
        )
        _report(jobs, text, as_json)
    else:
        raise InvalidRequest("Give either a job's id or --tenant.")


@command.command()
def retry(job: JobId, as_json: AsJson = False, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Submit a failed or cancelled job again, and print the new job's id."""
    new = ask(url, redis, lambda admin: admin.retry(job))
    _report(new, new.id, as_json)


@command.command()
def move(job: JobId, as_json: AsJson = False, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Hand a running job over to another worker, which continues its answer."""
    status = ask(url, redis, lambda admin: admin.move(job))
    _report(status, f"{status.id} is on {status.worker} now.", as_json)


def _report(result: object, text: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print_lines([Line(text)])


def _row(job: JobStatus) -> dict[str, object]:
    return {
        "JOB": job.id,
        "STATE": job.state,
        "MODEL": job.model,
        "TENANT": job.tenant,
        "PRIORITY": job.priority,
        "SUBMITTED": clock(job.submitted),
        "ATTEMPTS": job.attempts,
        "TOKENS": job.output_tokens,
        "WORKER": job.worker,
        "NOTE": f"waiting for {job.waiting_for}" if job.waiting_for else job.reason,
    }


def _facts(job: JobStatus) -> list[Line]:
    facts = {
        "state": f"{job.state} ({job.code})" if job.state == "failed" else job.state,
        "asked for": job.name or "",
        "model": job.model,
        "fell back": job.fell_back or "",
        "route": job.route,
        "kind": f"{'detached' if job.detached else 'attached'}, {'' if job.streamed else 'not '}streamed",
        "tenant": job.tenant,
        "key": job.key or "",
        "priority": str(job.priority),
        "requires": ", ".join(job.requires),
        "submitted": clock(job.submitted),
        "attempts": str(job.attempts),
        "time": _phases(job),
        "tokens": _tokens(job),
    }
    return [Line(job.id, bold=True), *(Line(f"{name:>10}  {fact}") for name, fact in facts.items() if fact)]


def _phases(job: JobStatus) -> str:
    """The time that it waited includes that between attempts."""
    if not job.ended:
        return ""
    attempts = [(attempt.began, attempt.ended) for attempt in job.setbacks]
    if job.began and (not job.setbacks or job.began >= job.setbacks[-1].ended):
        attempts.append((job.began, job.ended))
    phases = collections.defaultdict[str, float](float)
    phases["queued"] = job.ended - job.submitted - sum(ended - began for began, ended in attempts)
    for began, ended in attempts:
        if not job.first_output or ended < job.first_output:
            phases["running" if ended == job.ended else "failed attempts"] += ended - began
        else:
            phases["prefill"] += max(job.first_output - began, 0)
            phases["decoding"] += ended - max(job.first_output, began)
    return ", ".join(f"{name} {duration(seconds)}" for name, seconds in phases.items())


def _tokens(job: JobStatus) -> str:
    if job.output_tokens is None:
        return ""
    counts = f"{job.input_tokens:,} input ({job.cached_tokens:,} cached), {job.output_tokens:,} output"
    return f"{counts}, estimated" if job.estimated else counts


def _story(job: JobStatus) -> Iterator[tuple[str, str]]:
    """What happened, each with the time since the job was submitted if Redis recorded it."""

    def at(moment: float) -> str:
        return f"+{duration(moment - job.submitted)}"

    if job.started:
        yield at(job.started), f"Waited {duration(job.started - job.submitted)} for a worker."
    verb, place = "Started", ""
    for attempt in job.setbacks:
        yield (
            at(attempt.began),
            f"{verb} on {attempt.worker}{place}{f', as {attempt.model}' if attempt.model else ''}.",
        )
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
