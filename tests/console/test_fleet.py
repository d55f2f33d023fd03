import re

import pytest
from playwright.sync_api import expect

from tests.support.servers import AOF, RedisServer

pytestmark = pytest.mark.slow


def test_the_fleet_follows_workers_as_they_come_and_go(site, tab):
    tab.open()
    expect(tab.heading).to_have_text("Fleet")
    expect(tab.text("No worker is ready")).to_be_visible()

    worker = site.worker("a", "--capacity", 4, kind="sglang")
    expect(tab.rows("Workers")).to_contain_text(["aReadysglangm0 / 4"])
    expect(tab.text("1 of 1 worker ready, with 0 of 4 slots in use")).to_be_visible()
    expect(tab.rows("Models")).to_contain_text(["m10 / 4"])

    worker.kill()
    expect(tab.text("No workers yet")).to_be_visible()


def test_it_says_what_waits_and_why_a_worker_is_out_of_service(site, tab):
    worker = site.worker("a", "--capacity", 1)
    worker.engine.inject("hold")
    site.submit(), site.submit()
    site.submit(headers={"X-Fabric-Requires": "tpu"})
    tab.open("/fleet")
    expect(tab.rows("Waiting", "a free slot")).to_have_count(1)
    expect(tab.rows("Waiting", "tpu")).to_have_count(1)
    expect(tab.page.get_by_role("region", name="Queue", exact=True)).to_contain_text("2 queued1 running")

    worker.engine.kill()
    outage = tab.until(lambda: site.rig.fleet().workers[0].out_of_service.get("m"))
    expect(tab.rows("Workers", "Out of service")).to_contain_text("m, since")
    expect(tab.rows("Workers")).to_contain_text([outage.reason[:10]])


def test_the_charts_show_ended_jobs(site, tab):
    site.worker("a")
    site.finished(max_tokens=50)
    tab.open("/fleet")
    chart = tab.page.get_by_role("img", name="Tokens a second").locator(".u-over")
    values = tab.page.locator(".chart-values")

    def pointing_finds_the_job():
        width = chart.bounding_box()["width"]
        for x in range(1, int(width), 8):
            chart.hover(position={"x": x, "y": 20})
            if "output 10" in "".join(values.all_inner_texts()):  # in a sample of five seconds
                return True
        return False

    tab.until(pointing_finds_the_job)


def test_a_drain_is_confirmed_first_and_can_be_undone(site, tab):
    site.worker("a")
    tab.open("/fleet")
    tab.press("Drain a")
    tab.press("Go back")
    assert site.admin("GET", "audit") == []

    tab.press("Drain a")
    tab.confirm("Drain")
    expect(tab.rows("Workers")).to_contain_text(["Draining"])
    assert site.rig.fleet().workers[0].state == "draining"
    tab.press("Undo drain a")
    expect(tab.rows("Workers")).to_contain_text(["Ready"])

    tab.go("Audit log")
    expect(tab.rows("Audit log", "worker a")).to_have_count(2)


def test_draining_the_last_ready_worker_of_a_model_is_warned_of(site, tab):
    site.worker("a"), site.worker("b", models=["m", "n"])
    tab.open("/fleet")
    expect(tab.rows("Workers", "Ready")).to_have_count(2)
    tab.press("Drain b")
    expect(tab.dialog.locator(".notice")).to_contain_text(re.compile("last ready worker.* for n$"))
    tab.press("Go back")

    tab.press("Drain a")
    expect(tab.dialog).not_to_contain_text("last ready worker")
    site.call("PUT", "/admin/v1/workers/b/drain")
    expect(tab.dialog.locator(".notice")).to_contain_text(re.compile("last ready worker.* for m$"))


@pytest.fixture
def with_aof(rig):
    """Or else the fleet would always have a warning. It must come before `site`."""
    rig.use(RedisServer, *AOF)


@pytest.mark.standalone
def test_all_is_not_well_while_many_requests_fail(with_aof, site, tab):
    engine = site.worker("a").engine
    site.finished()
    tab.open("/fleet")
    expect(tab.text("All is well")).to_be_visible()
    engine.inject("status", status=400, times=None, when="Hello")
    for _ in range(3):
        site.finished()
    expect(tab.text("3 of 4 requests failed in the last minute")).to_be_visible()
    expect(tab.text("All is well")).to_have_count(0)
    assert tab.accessibility_violations() == []
    tab.text("See the failed requests").click()
    expect(tab.rows("Requests")).to_contain_text(["Failed"] * 3)
    expect(tab.rows("Requests")).to_have_count(3)


def test_the_notice_of_old_figures_leaves_the_whole_chat_in_the_window(site, tab):
    site.worker("a")
    tab.allow_failures("net::")
    tab.page.clock.install()
    tab.open("/playground")
    expect(tab.field("Message")).to_be_visible()
    site.gateway.kill()
    tab.page.clock.fast_forward(60_000)
    expect(tab.text("These figures are old")).to_be_visible()
    expect(tab.page.get_by_role("region", name="Chat", exact=True)).to_be_in_viewport(ratio=1)


def test_the_address_holds_the_filter_and_the_open_worker(site, tab):
    site.worker("east"), site.worker("west")
    tab.open("/fleet")
    tab.field("Filter workers").fill("WES")
    tab.press("west")
    tab.page.reload()
    expect(tab.dialog).to_contain_text("Slots in use")
    tab.press("Close")
    expect(tab.rows("Workers")).to_have_count(1)
    expect(tab.rows("Workers")).to_contain_text(["west"])


@pytest.mark.standalone
@pytest.mark.parametrize(
    ("member", "fault", "cure", "said"),
    [
        ("gateway", "kill", "start", "The gateway does not answer"),
        ("gateway", "freeze", "thaw", "The gateway does not answer"),
        ("redis", "kill", "start", "Redis"),
    ],
)
def test_old_figures_are_announced_until_new_ones_come(site, tab, member, fault, cure, said):
    site.worker("a")
    tab.allow_failures("net::", 503)
    tab.open("/fleet")
    expect(tab.rows("Workers")).to_have_count(1)
    announcement = tab.page.get_by_role("status", name="Connection")
    expect(announcement).to_be_empty()

    process = site.gateway if member == "gateway" else site.rig.redis
    getattr(process, fault)()
    expect(announcement).to_contain_text("These figures are old")
    expect(announcement).to_contain_text(said)
    expect(tab.rows("Workers")).to_have_count(1)

    getattr(process, cure)()
    expect(announcement).to_be_empty()


def test_a_hidden_tab_does_not_poll(site, tab):
    def set_visibility(state):
        tab.page.evaluate(
            """(value) => {
                Object.defineProperty(document, "visibilityState", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange", { bubbles: true }));
            }""",
            state,
        )

    tab.page.clock.install()
    tab.open("/fleet")
    expect(tab.text("No workers yet")).to_be_visible()
    set_visibility("hidden")
    tab.page.evaluate("() => { const real = fetch; window.calls = 0; fetch = (r) => (calls++, real(r)); }")
    tab.page.clock.run_for(120_000)
    assert tab.page.evaluate("calls") == 0
    set_visibility("visible")
    tab.until(lambda: tab.page.evaluate("calls"))
