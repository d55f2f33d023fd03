import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_requests_are_filtered_and_found_by_id(site, tab):
    worker = site.worker("a", models=["m", "n"])
    done = site.finished(headers={"X-Fabric-Tenant": "acme"})
    worker.engine.inject("hold", after=1)
    running = site.submit(model="n")
    tab.open("/requests")
    expect(tab.rows("Requests")).to_contain_text([running[:12], done[:12]])

    tab.choose("Running")
    expect(tab.rows("Requests").locator("th")).to_have_text([f"{running[:12]}…"])
    tab.field("Tenant").fill("acme")
    tab.field("Tenant").press("Enter")
    expect(tab.text("No request matches")).to_be_visible()
    tab.choose("All")
    tab.field("Ended").select_option("Last hour")
    tab.page.reload()
    expect(tab.rows("Requests").locator("th")).to_have_text([f"{done[:12]}…"])

    tab.field("Request id").fill(f" {done} ")
    tab.press("Find")
    expect(tab.page.get_by_role("region", name="Details")).to_contain_text("Tenantacme")
    expect(tab.page.locator(".figures")).to_contain_text("Output tokens16")


def test_the_timeline_shows_each_attempt_and_the_hand_over(site, tab):
    first = site.worker("a")
    first.engine.inject("hold", after=5)
    job = site.submit()
    tab.open(f"/requests/{job}")
    phases = tab.page.get_by_role("list", name="Phases").get_by_role("listitem")
    expect(phases).to_contain_text(["Queued", "Prefill on a", "Decode on a"])

    site.worker("b")
    first.kill()
    expect(phases).to_contain_text(["Queued", "Prefill on a", "Decode on a", "Hand-over", "Decode on b"])
    expect(phases).to_have_count(5)
    expect(phases.nth(2)).to_contain_text(site.job(job)["setbacks"][0]["reason"])


def test_a_request_is_cancelled_and_retried(site, tab):
    worker = site.worker("a")
    worker.engine.inject("hold", after=1)
    job = site.submit()
    tab.until(lambda: worker.engine.stats().held)
    tab.open(f"/requests/{job}")
    tab.press("Cancel request")
    tab.confirm("Cancel request")
    expect(tab.text("Cancelled in the console")).to_be_visible()
    tab.until(lambda: worker.engine.stats().aborted)

    tab.press("Retry")
    expect(tab.page.locator(".page-header .badge")).to_have_text("Done")
    assert site.job(tab.page.url.rpartition("/")[2])["submitted"] > site.job(job)["submitted"]


def test_a_team_sees_and_cancels_only_its_own(site, tab):
    site.worker("a").engine.inject("hold", times=2)
    ours, theirs = site.key("ours"), site.key("theirs")
    our_job, their_job = site.submit(key=ours), site.submit(key=theirs)
    tab.open("/requests", ours)
    expect(tab.rows("Requests").locator("th")).to_have_text([f"{our_job[:12]}…"])
    tab.rows("Requests").get_by_role("link").click()
    tab.press("Cancel request")
    tab.confirm("Cancel request")
    assert site.job(our_job)["state"] == "cancelled"

    tab.allow_failures(404)
    tab.open(f"/requests/{their_job}")
    expect(tab.text("There is no such request")).to_be_visible()
    assert not [url for url in tab.urls if "/admin/" in url]
