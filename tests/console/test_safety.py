"""Others' text stays text, other sites stay out, and a browser's own client can resume."""

import functools
import http.server
import json
import threading

import pytest
from playwright.sync_api import expect

from fabric.testing import read
from tests.console.site import batch_file, script_answer, upload_batch
from tests.support.waiting import until

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>/\"'&amp;%41?#"
REVERSING = "\u202egpj.exe"


def test_names_stay_text_on_every_screen(site, tab):
    site.worker("a", "--capability", "<b>c</b>", models=[MARKUP])
    site.admin("PUT", "models", f"name {MARKUP}", {"to": {MARKUP: 1}})
    job = site.finished(key=site.key(MARKUP), model=MARKUP)
    tab.open("", site.admin_key)
    for path in ("fleet", "usage", "requests", f"requests/{job}", "models", "tenants", "keys", "audit"):
        tab.open(f"/{path}")
        expect(tab.text(MARKUP).first).to_be_visible()
        expect(tab.page.locator("main img, main b")).to_have_count(0)

    tab.open("/tenants")
    tab.act_on(MARKUP, "See requests")
    expect(tab.field("Tenant")).to_have_value(MARKUP)
    expect(tab.rows("Requests")).to_have_count(1)
    tab.go("Keys")
    tab.act_on(MARKUP, "Revoke")
    tab.confirm("Revoke")
    assert [key["name"] for key in site.admin("GET", "keys")] == ["root"]


def test_a_character_that_would_reverse_a_name_is_spelled_out(site, tab):
    site.worker("a").engine.inject("hold")
    job = site.submit()
    site.call("POST", f"/admin/v1/jobs/{job}/cancel", {"reason": REVERSING})
    tab.open("/batches")
    upload_batch(tab, REVERSING, batch_file(1))
    for path in ("/batches", f"/requests/{job}"):
        tab.open(path)
        expect(tab.text("\\u{202e}gpj.exe")).to_be_visible()
        assert "\u202e" not in tab.page.content()


def test_prompts_and_answers_stay_text(site, tab):
    html = f"<script>alert(1)</script>\n\nA {MARKUP} <slot name='0'></slot>"
    links = (
        "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](/admin/v1/keys) "
        f"[e](//127.0.0.1/) ![picture]({site.url}/pixel.png)"
    )
    script_answer(site.worker("a").engine, f"{html}\n\n{links}", reasoning=html)
    tab.open("/playground")
    answer = tab.say(html)
    for part in (tab.page.locator(".prompt"), answer.locator(".reasoning"), answer.locator(".content")):
        expect(part).to_contain_text("<script>alert(1)</script>")
        expect(part).to_contain_text("<img src=x onerror=alert(1)>")
        expect(part.locator("script, img, slot")).to_have_count(0)
    expect(answer.locator(".content a")).to_have_text(["[image: picture]"])
    assert not [url for url in tab.urls if "pixel" in url]


def test_markdown_too_deep_to_parse_is_shown_as_it_came(site, tab):
    script_answer(site.worker("a").engine, ">" * 5000 + " deep")
    tab.open("/playground")
    expect(tab.say("One").locator(".content pre")).to_contain_text(">>> deep")
    assert all("RangeError" in problem for problem in tab.problems)  # which React logs as it recovers
    tab.problems.clear()


@pytest.fixture
def other_site(browser, tmp_path):
    """An empty page from another port of loopback, with no policy of its own."""
    (tmp_path / "index.html").write_text("<!doctype html><title>Other</title><body>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            yield page
        server.shutdown()


_FETCH = "([url, init]) => fetch(url, init).then((reply) => reply.status, () => 'blocked')"
# As plain text, a field and its value are joined by "=", which here falls inside a JSON string.
_SUBMIT_FORM = """(action) => {
    const form = document.createElement("form");
    Object.assign(form, { action, method: "POST", enctype: "text/plain" });
    form.append(Object.assign(document.createElement("input"), { name: '{"name": "a', value: 'b"}' }));
    document.body.append(form);
    form.submit();
}"""
_FRAME = """(src) => new Promise((onload) => {
    document.body.append(Object.assign(document.createElement("iframe"), { src, onload }));
}).then(() => {})"""


@pytest.mark.parametrize("flags", [(), ("--cors-origin", "*")], ids=["default", "any-origin"])
def test_another_sites_page_cannot_use_the_admin_routes_of_a_gateway_with_no_keys(site, other_site, flags):
    gateway = site.rig.gateway(*flags).url
    keys, new_key = f"{gateway}/admin/v1/keys", {"method": "POST", "body": '{"name": "a"}'}
    for url, init in [
        (keys, {}),
        (keys, new_key),
        (keys, new_key | {"headers": {"Content-Type": "application/json"}}),
        (f"{gateway}/v1/account/jobs", {}),
    ]:
        assert other_site.evaluate(_FETCH, [url, init]) in ("blocked", 403)
    other_site.evaluate(_FETCH, [keys, new_key | {"mode": "no-cors"}])

    other_site.evaluate(_FRAME, f"{gateway}/console")
    assert other_site.frames[1].url.startswith("chrome-error:")
    with other_site.expect_response(keys) as form_reply:
        other_site.evaluate(_SUBMIT_FORM, keys)
    assert form_reply.value.status == 403
    assert site.admin("GET", "keys") == []


def test_an_event_source_resumes_through_a_killed_gateway(site, tab):
    engine = site.worker("a").engine
    engine.inject("hold", after=5)
    site.key("server")
    url = site.chat(stream=True, headers={"Prefer": "respond-async"})["stream_url"]
    tab.allow_failures("net::", 401)
    tab.open()
    tab.settle()
    tab.page.evaluate(
        """(url) => {
            Object.assign(window, { events: [], source: new EventSource(url) });
            source.onmessage = ({ data }) => events.push(data);
        }""",
        url,
    )
    until(lambda: '.4"' in tab.page.evaluate("events.join()"))

    site.gateway.kill()
    until(lambda: tab.page.evaluate("source.readyState === EventSource.CONNECTING"))
    engine.release()
    site.gateway.start()
    until(lambda: tab.page.evaluate("source.readyState === EventSource.CLOSED"))
    *chunks, last = tab.page.evaluate("events")
    deltas = [choice["delta"] for chunk in chunks for choice in json.loads(chunk)["choices"]]
    assert (read("".join(delta.get("content") or "" for delta in deltas)).tokens, last) == (16, "[DONE]")
