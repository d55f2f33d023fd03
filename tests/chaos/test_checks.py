"""The chaos run's checks pass an engine's own answers, and fail each once it is damaged."""

import dataclasses
import json

import aiohttp
import pytest

from fabric.protocol.routes import CHAT, MESSAGES, RESPONSES
from tests.chaos import promises
from tests.chaos.callers import Story
from tests.chaos.faults import Harm
from tests.chaos.plans import MODEL, Plan
from tests.chaos.replies import Broken

PLAN = dataclasses.replace(Plan.draw(0, 0), streamed=True, sampled=True, thinks=True, words=12, hold=None)


async def events_from(engine, plan):
    body = plan.body | {"stream": True}
    async with aiohttp.request("POST", engine.url + plan.route, json=body) as reply:
        lines = (await reply.text()).splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("shape", ["text", "tools", "json"])
async def test_any_word_that_is_lost_repeated_or_spliced_in_is_caught(rig, route, shape):
    engine, plan = rig.engine(pace=0, **MODEL), dataclasses.replace(PLAN, route=route, shape=shape)
    events, other = await events_from(engine, plan), await events_from(engine, plan)
    promises.check_answer(Story(plan, events=events, ending="done"))
    with_words = [place for place, event in enumerate(events) if '" a.' in json.dumps(event)]
    assert len(with_words) >= plan.words
    for place in with_words:
        before, event, after = events[:place], events[place], events[place + 1 :]
        promises.check_answer(Story(plan, events=before, ending="left"))
        spliced = [before + other[place:]] if place > with_words[0] else []
        for damaged in (before, before + after, [*before, event, event, *after], *spliced):
            with pytest.raises(Broken):
                promises.check_answer(Story(plan, events=damaged, ending="done"))


@pytest.mark.parametrize(
    ("ending", "harms"),
    [("stream_interrupted", Harm.ATTEMPTS), ("401", Harm.SICK_ENGINE), ("queue_full", Harm.NONE)],
)
def test_a_job_with_default_options_may_not_fail_for_anothers_fault(ending, harms):
    plan = dataclasses.replace(PLAN, shape="tools", default_attempts=True)
    with pytest.raises(Broken, match=ending):
        promises.check_ending(Story(plan, ending=ending), harms)
