import json

import pytest
from playwright.sync_api import expect

from tests.console.site import batch_file, upload_batch

pytestmark = pytest.mark.slow


def test_a_team_uploads_a_batch_and_downloads_its_results(site, tab):
    site.worker("a")
    key = site.key("team")
    tab.open("/batches", key)
    upload_batch(tab, "reviews.jsonl", batch_file(5))
    expect(tab.rows("Batches", "reviews.jsonl")).to_contain_text("Completed5 of 5")
    results = tab.download(lambda: tab.act_on("reviews.jsonl", "Download results"))
    assert sorted(json.loads(line)["custom_id"] for line in results.splitlines()) == [
        f"r{n}" for n in range(5)
    ]
    assert key not in "".join(tab.urls)

    tab.press("Sign out")
    tab.sign_in(site.key("other"))
    expect(tab.text("No batches yet")).to_be_visible()


def test_a_batch_shows_its_progress_and_is_cancelled(site, tab):
    engine = site.worker("a").engine
    engine.inject("hold", when="Slow")
    slow = batch_file(1).replace(b"r0", b"slow").replace(b"Hello", b"Slow")
    tab.open("/batches")
    upload_batch(tab, "long.jsonl", batch_file(3) + b"\n" + slow)
    expect(tab.rows("Batches")).to_contain_text(["3 of 4"])
    tab.act_on("long.jsonl", "Cancel")
    tab.confirm("Cancel batch")
    expect(tab.rows("Batches")).to_contain_text(["Cancelled3 of 4, 1 not answered"])
    expect(tab.rows("Batches").locator(".bar-track span")).to_have_attribute("style", "width: 75%;")
    tab.press("long.jsonl")
    assert len(tab.download(tab.button("Download results").click).splitlines()) == 3


def test_a_batch_whose_requests_failed_does_not_look_like_a_success(site, tab):
    site.worker("a").engine.inject("status", status=400, times=None, when="Bad")
    bad = batch_file(1).replace(b"r0", b"bad").replace(b"Hello", b"Bad")
    tab.open("/batches")
    upload_batch(tab, "all.jsonl", bad)
    upload_batch(tab, "some.jsonl", batch_file(2) + b"\n" + bad)
    expect(tab.rows("Batches", "all.jsonl")).to_contain_text("All failed0 of 1, 1 failed")
    expect(tab.rows("Batches", "some.jsonl")).to_contain_text("Completed with errors2 of 3, 1 failed")
    expect(tab.rows("Batches").locator(".badge.good")).to_have_count(0)


def test_a_bad_file_names_its_line(site, tab):
    site.worker("a")
    tab.open("/batches")
    upload_batch(tab, "bad.jsonl", batch_file(1) + b"\nnot json")
    tab.press("bad.jsonl")
    tab.page.reload()
    expect(tab.dialog).to_contain_text("Line 2")
