"""Signing in, and the screens for models, tenants, keys and usage."""

import csv
import urllib.error

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def take_secret(tab):
    secret = tab.dialog.locator("pre").inner_text()
    tab.press("I have saved it")
    return secret


def works(site, key):
    try:
        return bool(site.call("GET", "/v1/account", key=key)["key"])
    except urllib.error.HTTPError as error:
        assert error.code == 401
        return False


def test_the_first_key_is_an_admin_key_and_signs_its_maker_in(site, tab):
    tab.open("/keys")
    tab.press("New key")
    expect(tab.dialog).to_contain_text("locks this fabric")
    tab.confirm("Create key")
    secret = take_secret(tab)
    expect(tab.rows("Keys")).to_contain_text(["Admin, you"])
    assert site.call("GET", "/v1/account", key=secret)["admin"]

    tab.act_on("admin", "Rotate")
    tab.confirm("Rotate")
    assert take_secret(tab) != secret
    tab.page.reload()
    expect(tab.rows("Keys")).to_contain_text(["Admin, you"])


def test_a_key_stays_in_its_tab_and_out_of_every_url(site, tab):
    key = site.key("team")
    tab.allow_failures(401)
    tab.open("/requests?state=failed")
    for wrong, said in (("fk-wrong", "key"), ("clé à molette", "That is not a key")):
        tab.sign_in(wrong)
        expect(tab.page.get_by_role("alert")).to_contain_text(said)

    tab.sign_in(f" {key} ")
    expect(tab.page.get_by_role("radio", name="Failed")).to_be_checked()
    assert key not in str(tab.context.storage_state()) + tab.page.content() + "".join(tab.urls)
    tab.press("Sign out")
    expect(tab.heading).to_have_text("Sign in")
    assert tab.page.evaluate("sessionStorage.length") == 0


def test_a_revoked_key_is_signed_out(site, tab):
    tab.open("/requests", site.key("team"))
    site.admin("DELETE", "keys", "team")
    expect(tab.text("Your key no longer works")).to_be_visible()


def test_a_key_is_made_changed_rotated_and_revoked(site, tab):
    site.key("other")
    tab.open("/keys", site.admin_key)
    tab.press("New key")
    tab.field("Name").fill("other")
    tab.field("Tenant").fill("search")
    tab.field("Tokens a day").fill("5000")
    tab.field("Expires").fill("2020-01-02T03:04")
    tab.press("Create key")
    expect(tab.dialog.get_by_role("alert")).to_contain_text("in the past")
    tab.field("Expires").fill("2099-01-02T03:04")
    tab.dialog.get_by_text("More limits").click()
    tab.field("Allowed models").fill("m\n\n a,b ")
    tab.field("Default job options").fill("timeout = 120")
    tab.allow_failures(400)
    tab.press("Create key")
    expect(tab.dialog.get_by_role("alert")).to_contain_text("There is a key named 'other'")
    tab.field("Name").fill(" bot ")
    tab.confirm("Create key")
    secret = take_secret(tab)
    made = site.call("GET", "/v1/account", key=secret)["key"]
    wanted = {
        "tenant": "search",
        "tokens_per_day": 5000,
        "models": ["m", "a,b"],
        "defaults": {"timeout": "120"},
    }
    assert made == made | wanted | {"admin": False}
    expect(tab.rows("Keys", "bot")).to_contain_text("Jan 2, 2099, 03:04")

    tab.act_on("bot", "Edit")
    tab.field("Tokens a day").fill("")
    tab.confirm("Save")
    assert site.admin("GET", "audit")[0]["changes"] == {"tokens_per_day": [5000, None]}

    tab.act_on("bot", "Rotate")
    tab.confirm("Rotate")
    new_secret = take_secret(tab)
    tab.until(lambda: works(site, new_secret) and not works(site, secret))

    tab.act_on("bot", "Revoke")
    expect(tab.dialog).to_contain_text("Its unfinished batches fail")
    tab.button("Revoke").press("Enter")
    expect(tab.page.get_by_role("region", name="Keys table")).to_be_focused()
    expect(tab.rows("Keys", "bot")).to_have_count(0)
    tab.until(lambda: not works(site, new_secret))


def test_editing_a_key_keeps_what_someone_else_has_changed(site, tab):
    site.key("bot", admin=True, tokens_per_day=900, defaults={"timeout": "60", "priority": "1"})
    tab.open("/keys", site.admin_key)
    tab.act_on("bot", "Edit")
    theirs = {"admin": False, "tokens_per_day": None, "defaults": {"timeout": "30"}}
    site.admin("PATCH", "keys", "bot", theirs)
    tab.field("Tokens a month").fill("7000")
    tab.dialog.get_by_text("More limits").click()
    tab.field("Default job options").fill("timeout=60")
    tab.press("Save")
    expect(tab.dialog.get_by_role("alert")).to_contain_text("To remove a default")
    tab.field("Default job options").fill("timeout=60\npriority=2")
    tab.confirm("Save")
    key = site.admin("GET", "keys")[0]
    assert key == key | theirs | {"tokens_per_month": 7000, "defaults": {"timeout": "30", "priority": "2"}}


def test_editing_a_tenant_or_a_price_keeps_what_someone_else_has_changed(site, tab):
    site.worker("a")
    site.admin("PATCH", "tenants", "acme", {"tokens_per_day": 900})
    site.admin("PATCH", "prices", "m", {"input": 1})
    tab.open("/tenants")
    tab.act_on("acme", "Edit limits")
    site.admin("PATCH", "tenants", "acme", {"tokens_per_day": None, "max_jobs": 3})
    tab.field("Weight").fill("5")
    tab.confirm("Save")
    assert site.admin("GET", "config")["tenants"] == {"acme": {"weight": 5, "max_jobs": 3}}

    tab.go("Models")
    tab.act_on("m", "Set prices")
    site.admin("PATCH", "prices", "m", {"output": 2})
    tab.field("Input").fill("")
    tab.confirm("Save")
    assert site.admin("GET", "config")["prices"] == {"m": {"output": 2}}

    expect(tab.rows("Served models")).to_contain_text(["2.00"])
    tab.act_on("m", "Set prices")
    tab.field("Input").fill("")
    tab.field("Output").fill("")
    tab.confirm("Save")
    assert not site.admin("GET", "config").get("prices")


def test_a_model_name_is_edited_as_it_is_now(site, tab):
    site.worker("a", models=["m", "n"])
    site.admin("PUT", "models", "chat", {"to": {"m": 1}})
    tab.open("/models")
    expect(tab.rows("Model names")).to_have_count(1)
    site.admin("PUT", "models", "chat", {"to": {"n": 1}})
    tab.act_on("chat", "Edit")
    tab.field("Weight 1").fill("2")
    tab.confirm("Save")
    assert site.admin("GET", "config")["models"] == {"chat": {"to": {"n": 2}}}


def test_a_tenant_links_to_its_own_keys_alone(site, tab):
    for name, tenant in {"a": "t1", "b": "t1", "c": "t10", "t1-old": "t2"}.items():
        site.key(name, tenant=tenant)
    tab.open("/tenants", site.admin_key)
    tab.page.get_by_role("link", name="2 keys").click()
    expect(tab.rows("Keys").locator("th")).to_have_text(["a", "b"])
    expect(tab.page.get_by_role("heading", level=2)).to_have_text("2 of 5 keys")
    tab.press("Show all tenants")
    expect(tab.page.get_by_role("heading", level=2)).to_have_text("5 keys")


def test_a_long_table_is_paged_sorted_and_filtered(site, tab):
    for number in range(1, 31):
        site.admin("PATCH", "tenants", f"team-{number}", {"weight": number})
    tab.open("/tenants")
    expect(tab.rows("Tenants")).to_have_count(25)
    tab.press("Next page")
    expect(tab.text("26–30 of 30")).to_be_visible()
    tab.press("Weight")
    expect(tab.rows("Tenants").first).to_contain_text("team-30")
    tab.field("Filter tenants").fill("team-3")
    expect(tab.rows("Tenants").locator("th")).to_have_text(["team-30", "team-3"])


def test_a_tenant_gets_a_budget_that_fills(site, tab):
    worker = site.worker("a")
    tab.open("/tenants")
    tab.press("New tenant")
    tab.field("Name").fill("acme")
    tab.field("Tokens a month").fill("500")
    tab.confirm("Save")
    expect(tab.rows("Tenants")).to_contain_text(["0 of 500 a month"])

    acme = {"X-Fabric-Tenant": "acme"}
    spent = site.chat(headers=acme)["usage"]["total_tokens"]
    tab.page.reload()
    expect(tab.rows("Tenants")).to_contain_text([f"{spent} of 500 a month"])

    worker.engine.inject("hold")
    job = site.submit(headers=acme)
    tab.act_on("acme", "Cancel its jobs")
    tab.confirm("Cancel its jobs")
    assert site.job(job)["state"] == "cancelled"
    tab.act_on("acme", "Remove limits")
    tab.confirm("Remove limits")
    expect(tab.text("No tenants yet")).to_be_visible()


def test_a_model_name_is_made_changed_and_removed(site, tab):
    site.worker("a", models=["org/big", "small"])
    tab.open("/models")
    tab.press("New model name")
    tab.field("Name").fill("chat")
    tab.field("Weight 1").fill("30")
    tab.press("Add a target")
    tab.press("Add a fallback")
    tab.field("Fallback 1").select_option("small")
    tab.field("Overflow after, in seconds").fill("2.5")
    tab.confirm("Save")
    expect(tab.rows("Model names")).to_contain_text(["75% org/big25% small"])
    wanted = {"to": {"org/big": 30, "small": 10}, "fallback": ["small"], "overflow_after": 2.5}
    assert site.admin("GET", "config")["models"] == {"chat": wanted}

    tab.act_on("chat", "Edit")
    tab.press("Remove target 1")
    tab.confirm("Save")
    assert site.admin("GET", "config")["models"] == {"chat": wanted | {"to": {"small": 10}}}

    tab.act_on("org/big", "Set prices")
    tab.field("Output").fill("0.4")
    tab.confirm("Save")
    expect(tab.rows("Served models", "org/big")).to_contain_text("0.40")
    tab.act_on("chat", "Remove")
    tab.confirm("Remove")
    expect(tab.text("No model names yet")).to_be_visible()


def test_usage_is_grouped_priced_and_exported(site, tab):
    site.worker("a")
    site.admin("PATCH", "prices", "m", {"output": 10_000})
    site.chat(key=site.key("one", tenant="search"), max_tokens=100)
    site.chat(key=site.key("two", tenant="search"), max_tokens=50)
    tab.open("/usage", site.admin_key)
    expect(tab.page.locator(".figures")).to_contain_text("Output tokens150Cost1.50")
    expect(tab.page.get_by_role("img", name="Tokens by day").locator("canvas")).to_be_visible()
    expect(tab.rows("Usage").locator("th")).to_have_text(["search"])

    tab.choose("Key")
    expect(tab.rows("Usage").locator("th")).to_have_text(["one", "two"])
    exported = csv.DictReader(tab.download(tab.button("Export CSV").click).splitlines())
    assert {row["key"]: row["output_tokens"] for row in exported} == {"one": "100", "two": "50"}
    assert site.admin_key not in "".join(tab.urls)

    tab.field("Tenant").fill("support")
    tab.field("Tenant").press("Enter")
    expect(tab.text("No usage in these days")).to_be_visible()
    tab.open("/usage?since=2025-02-02&until=2025-02-01")
    expect(tab.text("From is after To")).to_be_visible()


def test_a_teams_key_opens_its_own_usage_and_nothing_else(site, tab):
    site.worker("a")
    key = site.key("ours", tokens_per_day=900)
    spent = site.chat(key=key, max_tokens=7)["usage"]["total_tokens"]
    site.chat(key=site.key("theirs"))
    tab.open("", key)
    links = tab.page.get_by_role("navigation", name="Screens").get_by_role("link")
    expect(links).to_have_text(["Usage", "Requests", "Playground", "Batches"])
    expect(tab.rows("Budgets and limits", "This key")).to_contain_text(f"{spent} of 900 a day")
    expect(tab.page.locator(".figures")).to_contain_text("Output tokens7")

    tab.open("/usage?by=key&tenant=theirs")
    expect(tab.rows("Usage").locator("th")).to_have_text(["ours"])
    assert "theirs" not in tab.download(tab.button("Export CSV").click)
    tab.open("/keys")
    expect(tab.heading).to_have_text("For admins only")
