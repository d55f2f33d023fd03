"""The promises, as checks on one job. Each raises Broken."""

import json

from fabric.testing import read
from tests.chaos.faults import Harm


class Broken(Exception):
    pass


def expect(holds, complaint):
    if not holds:
        raise Broken(complaint)


def check_ending(story, harms):
    """`harms` are those of the faults that were under way while the job was."""
    plan, lossy = story.plan, Harm.WRITES in harms
    allowed = {
        "done": True,
        "left": plan.cancel_after is not None,
        "job_cancelled": story.cancelled,
        "stream_interrupted": lossy or (plan.fragile and Harm.ATTEMPTS in harms),
        "job_not_found": lossy and plan.detached,
        "bus_unavailable": Harm.OUTAGE in harms and not story.events,
        "disconnected": Harm.CONNECTIONS in harms and plan.gateway is not None,
    }
    expect(allowed.get(story.ending), f"it ended in {story.ending} ({story.message}) after {harms}")


def check_answer(story):
    """Whatever arrived is the start of one answer to this prompt, and all of it if the job is done.

    Returns the names of the engines that wrote it.
    """
    plan, events, done = story.plan, story.events, story.ending == "done"
    choices = [choice for event in events for choice in event["choices"]]
    parts = [choice["delta" if plan.streamed else "message"] for choice in choices]
    calls = [call for part in parts for call in part.get("tool_calls", ())]
    finishes = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    counts = {
        "response ids": len({event["id"] for event in events}),
        "roles": sum("role" in part for part in parts),
        "finish reasons": len(finishes),
    } | ({"tool calls": sum("id" in call for call in calls)} if plan.tool else {})
    for what, count in counts.items():
        expect(count == 1 or (count == 0 and not done), f"it has {count} {what}")
    expect(not finishes or choices[-1]["finish_reason"], "it goes on after its finish reason")

    text = "".join(part.get("content") or "" for part in parts)
    try:
        if arguments := "".join(call["function"]["arguments"] for call in calls):
            text += json.loads(arguments if done or arguments.endswith("}") else arguments + '"}')["text"]
        reading = read(text)
    except ValueError as error:
        raise Broken(f"its text is damaged: {error}") from None
    expect(not text or reading.answers(plan.prompt), "it answers another prompt")
    expect(reading.tokens == plan.tokens or not done, f"it is done after {reading.tokens} tokens")
    return reading.engines


def check_record(story, status, events):
    """Later, a second reader finds the same end and the same answer, or more of it if it was cut short."""
    seen = "done" if status.state == "done" else status.code
    # A gateway's reader takes [DONE] for the end, which a cancellation can still overtake.
    overtaken = story.cancelled and story.ending == "done"
    expect(
        seen == story.ending or overtaken, f"it ended in {story.ending}, and again in {seen or status.state}"
    )
    expect(events == story.events, "a second reader got another answer")
