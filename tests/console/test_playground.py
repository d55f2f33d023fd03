import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from fabric.testing import read
from tests.console.site import script_answer
from tests.console.tour import ANSWER
from tests.support.needs import needs

pytestmark = pytest.mark.slow

_WITHOUT_MARKS = """(element) => {
    const copy = element.cloneNode(true);
    for (const mark of copy.querySelectorAll("mark")) mark.replaceWith("|");
    return copy.textContent;
}"""


def ended(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def text_of(answer, part=".content"):
    """With a | for each hand-over, and the space before the first word that Markdown drops."""
    return " " + answer.locator(f"{part} .markdown").evaluate(_WITHOUT_MARKS)


def test_a_team_chats_with_settings_reasoning_and_timings(site, tab):
    engine = site.worker("a", models=["m", "n"], reasoning=4).engine
    tab.open("/playground", site.key("team"))
    tab.field("Model").select_option("n")
    tab.field("System prompt").fill("Be brief")
    tab.field("Temperature").fill("0.5")
    tab.field("Max tokens").fill("10")
    answer = ended(tab.say("One"))
    assert read(text_of(answer), reasoning=text_of(answer, ".reasoning")).answers("One")
    for said in ("on a", "First token", "10 tokens", "Reached the token limit"):
        expect(answer).to_contain_text(said)

    ended(tab.say("Two"))
    sent = engine.requests()[-1].json
    assert (sent["model"], sent["temperature"], sent["max_tokens"]) == ("n", 0.5, 10)
    assert [message["content"] for message in sent["messages"]] == ["Be brief", "One", text_of(answer), "Two"]


def test_markdown_is_shown(site, tab):
    script_answer(site.worker("a").engine, ANSWER)
    tab.open("/playground")
    answer = tab.say("Why?").locator(".content")
    expect(answer.locator("strong")).to_have_text("short wavelengths")
    expect(answer.get_by_role("cell", name="450 nm")).to_be_visible()
    expect(answer.locator("pre")).to_contain_text("** 4")
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.org")


def test_a_tool_call_is_shown_and_answered(site, tab):
    engine = site.worker("a").engine
    tab.open("/playground")
    tab.press("Insert an example")
    expect(ended(tab.say("Weather?")).get_by_role("figure")).to_contain_text('get_weather{"text":')

    tab.field("Result of get_weather").fill("Rain")
    tab.press("Send")
    ended(tab.page.get_by_role("article", name="Answer").nth(1))
    _, call, result = engine.requests()[-1].json["messages"]
    assert result == {"role": "tool", "content": "Rain", "tool_call_id": call["tool_calls"][0]["id"]}


def test_stop_frees_the_engine_and_also_takes_a_job_out_of_the_queue(site, tab):
    engine = site.worker("a", "--capacity", 1).engine
    engine.inject("hold", after=3, times=2)
    tab.open("/playground")
    answer = tab.say("One")
    expect(answer.locator(".content")).to_contain_text(".2")
    tab.press("Stop")
    expect(answer).to_contain_text("Stopped")
    tab.until(lambda: engine.stats().aborted)

    site.submit()
    expect(tab.say("Two")).to_contain_text("waiting for a free slot")
    tab.press("Stop")
    tab.until(lambda: site.rig.fleet().models[0].queued == 0)


def test_an_engines_refusal_is_shown_and_the_question_can_be_asked_again(site, tab):
    site.worker("a").engine.inject("status", status=400)
    tab.allow_failures(400)
    tab.open("/playground")
    answer = tab.say("One")
    expect(answer.get_by_role("alert")).to_be_visible()
    tab.press("Ask again")
    expect(answer).to_contain_text("16 tokens")


@pytest.mark.parametrize(("reasoning", "part"), [(0, ".content"), (8, ".reasoning")])
def test_a_move_marks_the_hand_over_where_the_other_worker_went_on(site, tab, reasoning, part):
    site.worker("a", reasoning=reasoning).engine.inject("hold", after=5)
    tab.open("/playground")
    answer = tab.say("One")
    expect(answer.locator(part)).to_contain_text(".4")

    tab.allow_failures(400)
    tab.press("Move to another worker")
    expect(tab.page.locator(".toast")).to_contain_text("worker")  # there is none yet
    site.worker("b", reasoning=reasoning)
    tab.press("Move to another worker")
    expect(ended(answer).locator(f"{part} mark")).to_have_text("Handed over from a to b")
    before, after = text_of(answer, part).split("|")
    assert [{word[0] for word in half.split()} for half in (before, after)] == [{"a"}, {"b"}]
    thought = text_of(answer, ".reasoning").replace("|", "") if reasoning else ""
    assert read(text_of(answer).replace("|", ""), reasoning=thought).tokens == 16


def test_a_mark_keeps_its_place_in_markdown_and_leaves_the_syntax_whole(site, tab):
    engine = site.worker("a").engine
    cut_at_each_bar = "A **bo|ld** and *|*strong** `co|de`\n\n```py\nx = |1\n```\n\n- one\n- t|wo"
    *parts, last = cut_at_each_bar.split("|")
    tab.open("/playground", site.key("team", defaults={"max_attempts": "10"}))
    for part in parts:
        script_answer(engine, part, whole=False)
    script_answer(engine, last)
    answer = ended(tab.say("One"))
    assert text_of(answer).split() == ["A", "bo|ld", "and", "|strong", "co|de", "x", "=", "|1", "one", "t|wo"]
    expect(answer.locator(".content strong")).to_have_count(2)


def test_an_answer_outlives_its_gateway_and_then_its_worker(site, tab):
    first = site.worker("a")
    first.engine.inject("hold", after=5)
    tab.allow_failures("net::")
    tab.open("/playground")
    answer = tab.say("One")
    expect(answer.locator(".content")).to_contain_text(".4")

    site.gateway.kill()
    expect(answer).to_contain_text("Reconnecting")
    first.engine.release(tokens=3)
    site.gateway.start()
    expect(answer.locator(".content")).to_contain_text(".7")
    site.worker("b")
    first.kill()
    expect(ended(answer).locator("mark")).to_have_text("Handed over from a to b")
    whole = read(text_of(answer).replace("|", ""))
    assert (whole.tokens, list(whole.engines)) == (16, ["a", "b"])


@needs("curl")
@pytest.mark.parametrize(("language", "program"), [("curl", "sh"), ("Python", sys.executable)])
def test_the_code_makes_the_same_call_and_holds_no_key(site, tab, language, program):
    engine, key = site.worker("a").engine, site.key("team")
    tab.open("/playground", key)
    tab.press("Insert an example")
    ended(tab.say('It\'s "$(exit 1)" `x` \\n\n\u202e 😀 true'))
    tab.press("View code")
    tab.choose(language)
    code = tab.dialog.locator("pre").text_content()
    assert key not in code and "\u202e" not in code

    subprocess.run([program, "-c", code], env=os.environ | {"FABRIC_API_KEY": key}, check=True)
    from_page, from_code = (request.json for request in engine.requests())
    assert [from_code[name] for name in ("messages", "tools")] == [from_page["messages"], from_page["tools"]]


@pytest.mark.real
def test_a_real_model_answers(site, tab, ollama):
    site.rig.worker(ollama, "--model", ollama.model)
    tab.open("/playground")
    tab.field("Temperature").fill("0")
    tab.field("Max tokens").fill("12")
    answer = ended(tab.say("Why is the sky blue?"))
    expect(answer.locator(".content")).to_contain_text(re.compile(r"\w+ \w+"))
    expect(answer).to_contain_text("tokens/s")
