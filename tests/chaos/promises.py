"""The promises, as checks on one job. Each raises Broken."""

import json

from fabric.testing import read
from tests.chaos.faults import Harm
from tests.chaos.replies import Broken, expect, fold

_JSON_OPENING = '{"text":"'


def check_ending(story, harms):
    """`harms` are those of the faults that were under way while the job was."""
    plan, lossy = story.plan, Harm.WRITES in harms
    # A job whose last attempt got an error from its engine ends in that error, whose code is a status.
    gave_up = story.ending == "engine_error" or story.ending.isdecimal() or "no attempts" in story.message
    if gave_up and plan.default_attempts and Harm.ATTEMPTS in harms:
        return
    allowed = {
        "done": True,
        "left": plan.cancel_after is not None,
        "job_cancelled": story.cancelled,
        "stream_interrupted": lossy or (plan.fragile and harms & (Harm.ATTEMPTS | Harm.SICK_ENGINE)),
        "job_not_found": lossy and plan.detached,
        "bus_unavailable": Harm.OUTAGE in harms and not story.events,
        "disconnected": Harm.CONNECTIONS in harms and plan.gateway is not None,
    }
    expect(allowed.get(story.ending), f"it ended in {story.ending} ({story.message}) after {harms}")


def check_answer(story):
    """Whatever arrived is the start of one answer to this prompt, and all of it if the job is done.

    Returns its reading: how many words it has, and which engines wrote them.
    """
    plan, done = story.plan, story.ending == "done"
    answer = fold(plan.route, story.events, plan.streamed)
    kinds, calls = [kind for kind, _ in answer.blocks], answer.texts("call")
    in_order = [kind for kind in ("reasoning", "text") if kind in kinds] + ["call"] * len(calls)
    expect(kinds == in_order, f"its parts are {kinds}")
    expect(len(set(answer.call_ids)) == len(calls), "two of its calls have one id")
    expect(len(calls) == plan.calls if done else len(calls) <= plan.calls, f"it has {len(calls)} tool calls")
    expect(answer.finished or not done, "it is done with no finish reason")

    reasoning, texts = "".join(answer.texts("reasoning")), answer.texts("text")
    try:
        wrapped, plain = (texts, []) if plan.shape == "json" else (calls, texts)
        said = "".join([*plain, *(_unwrap(each, done) for each in wrapped)])
        if plan.subword and not done:  # it may end inside a word
            reasoning, said = (reasoning, _less_last_word(said)) if said else (_less_last_word(reasoning), "")
        reading, thoughts = read(said, reasoning=reasoning), read(reasoning).tokens
    except ValueError as error:
        raise Broken(f"its text is damaged: {error}") from None
    expect(not reading.tokens or reading.answers(plan.prompt), "it answers another prompt")
    expect(thoughts == plan.thoughts or not (done or said), f"its reasoning has {thoughts} words")
    expect(reading.tokens == plan.words or not done, f"it is done after {reading.tokens} words")
    if done and not plan.subword:
        expect(answer.output_tokens in (None, plan.words), f"its usage says {answer.output_tokens} tokens")
    return reading


def _unwrap(text, whole):
    """The words in a call's arguments or in a JSON answer."""
    if whole or text.endswith("}"):
        return json.loads(text)["text"]
    return "" if _JSON_OPENING.startswith(text) else text.removeprefix(_JSON_OPENING).removesuffix('"')


def _less_last_word(text):
    return text.rpartition(" ")[0]


def check_record(story, status, events):
    """Later, a second reader finds the same end and the same answer, or more of it if it was cut short."""
    seen = "done" if status.state == "done" else status.code
    # A gateway's reader takes [DONE] for the end, which a cancellation can still overtake.
    overtaken = story.cancelled and story.ending == "done"
    same = seen == story.ending or (seen == "engine_error" and story.ending.isdecimal())
    expect(same or overtaken, f"it ended in {story.ending}, and again in {seen or status.state}")
    expect(events == story.events, "a second reader got another answer")
