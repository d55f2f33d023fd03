"""A busy fabric, and a walk through every screen and dialog, for the accessibility test and the screenshots.

Each walk is a generator, which yields a name whenever the page shows something new.
"""

from playwright.sync_api import expect

from tests.console.site import batch_file, script_answer, upload_batch
from tests.support.waiting import until

SCREENS = ["fleet", "usage", "requests", "playground", "batches", "models", "tenants", "keys", "audit"]
TEAM_SCREENS = ["usage", "requests", "playground", "batches"]

ANSWER = """## Why the sky is blue

Air scatters **short wavelengths** far more than long ones. This is [Rayleigh scattering](https://example.org):

| Color | Wavelength | Scattering |
|---|---|---|
| Blue | 450 nm | 5.9 |
| Red | 700 nm | 1.0 |

```python
scattering = (700 / wavelength) ** 4
```

- Violet scatters more still, but our eyes are less sensitive to it.
- At sunset the path is longer, so `red` is what is left."""


class BusyFabric:
    """Workers of two models, with model names, prices, teams and some ended jobs."""

    def __init__(self, site, *, pace=0.002):
        self.site = site
        llama = {"models": ["llama-8b"], "pace": pace, "prefill": pace / 10, "length": 60}
        self.workers = [
            site.worker("gpu-1", "--capacity", 16, **llama),
            site.worker("gpu-2", "--capacity", 16, **llama | {"pace": pace * 1.4}),
            site.worker("gpu-3", "--capacity", 4, kind="sglang", models=["qwen-14b"], pace=pace * 2),
        ]
        split = {"to": {"llama-8b": 90, "qwen-14b": 10}, "fallback": ["llama-8b"], "overflow_after": 5}
        site.admin("PUT", "models", "chat", split)
        site.admin("PATCH", "prices", "llama-8b", {"input": 0.1, "output": 0.4})
        site.admin(
            "PATCH", "tenants", "search", {"tokens_per_month": 5_000_000, "max_jobs": 200, "weight": 3}
        )
        site.admin("PATCH", "tenants", "support", {"tokens_per_day": 2_000_000, "tokens_per_minute": 90_000})
        self.search_key = site.key("search-prod", tenant="search", max_priority=0, tokens_per_day=400_000)
        self.support_key = site.key("support-bot", tenant="support", requests_per_minute=6000)
        for key in (self.search_key, self.support_key):
            site.finished(key=key, model="chat")

    def hold_next_answer(self, prompt):
        for worker in self.workers[:2]:
            worker.engine.inject("hold", after=20, when=prompt)

    def release(self):
        for worker in self.workers[:2]:
            worker.engine.clear()
            worker.engine.release()


def screens(tab, names):
    for name in names:
        tab.open(f"/{name}")
        yield name


def empty_walk(tab):
    yield from screens(tab, SCREENS)
    tab.allow_failures(400, 404)
    yield from screens(tab, ["requests/job-0-unknown", "nowhere"])
    tab.open("/keys")
    tab.press("New key")
    yield "first-key"
    tab.confirm("Create key")
    expect(tab.dialog).to_contain_text("fk-")
    yield "secret"


def admin_walk(tab, busy):
    tab.allow_failures(401)
    tab.open()
    expect(tab.heading).to_have_text("Sign in")
    yield "sign-in"
    tab.open("/batches", busy.site.admin_key)
    upload_batch(tab, "reviews.jsonl", batch_file(3, "llama-8b"))
    upload_batch(tab, "broken.jsonl", b"not json\n")
    expect(tab.rows("Batches", "broken.jsonl")).to_contain_text("Failed")
    busy.workers[2].engine.inject("hold", when="Never ends", times=None)
    upload_batch(tab, "tickets.jsonl", batch_file(300, "qwen-14b").replace(b"Hello", b"Never ends", 1))
    expect(tab.rows("Batches", "tickets.jsonl")).to_contain_text("In progress")
    yield from screens(tab, SCREENS)


def dialog_walk(tab):
    for name, path, steps in [
        ("worker", "/fleet", ["gpu-1"]),
        ("drain", "/fleet", ["Drain gpu-1"]),
        ("model-name", "/models", ["chat", "Edit"]),
        ("prices", "/models", ["llama-8b", "Set prices"]),
        ("remove-name", "/models", ["chat", "Remove"]),
        ("tenant", "/tenants", ["search", "Edit limits"]),
        ("cancel-jobs", "/tenants", ["search", "Cancel its jobs"]),
        ("remove-limits", "/tenants", ["search", "Remove limits"]),
        ("key", "/keys", ["search-prod", "Edit"]),
        ("rotate", "/keys", ["search-prod", "Rotate"]),
        ("revoke", "/keys", ["root", "Revoke"]),
        ("new-batch", "/batches", ["New batch"]),
        ("batch", "/batches", ["reviews.jsonl"]),
        ("failed-batch", "/batches", ["broken.jsonl"]),
        ("cancel-batch", "/batches", ["tickets.jsonl", "Cancel"]),
    ]:
        tab.open(path)
        (tab.press if len(steps) == 1 else tab.act_on)(*steps)
        expect(tab.dialog).to_be_visible()
        if name in ("tenant", "key"):
            tab.dialog.get_by_text("More limits").click()
        yield f"dialog-{name}"
    tab.open("/keys")
    tab.press("Actions for root")
    expect(tab.page.get_by_role("menu")).to_be_visible()
    yield "menu"


def playground_walk(tab, busy):
    tab.open("/playground?model=llama-8b")
    busy.hold_next_answer("Count for me")
    answer = tab.say("Count for me")
    expect(answer).to_contain_text(".19")
    tab.press("Move to another worker")
    expect(answer.locator("mark")).to_contain_text("Handed over from")
    yield "playground-moved"
    answer.get_by_role("link", name="Timeline").click()
    expect(tab.text("Hand-over")).to_be_visible()
    yield "request"
    tab.press("Cancel request")
    yield "dialog-cancel-request"
    tab.press("Go back")
    busy.release()
    tab.page.go_back()
    expect(answer).to_have_attribute("aria-busy", "false")

    tab.press("New chat")
    tab.press("Insert an example")
    expect(tab.say("What is the weather in Oslo?")).to_contain_text("get_weather")
    yield "playground-tool-call"
    tab.press("View code")
    tab.choose("Python")
    yield "dialog-code"


def markdown_walk(tab, busy):
    """It scripts an engine's next reply, so it gets a worker that no other job uses."""
    worker = busy.site.worker("cpu-1", kind="llama.cpp", models=["gemma-4b"])
    until(lambda: "gemma-4b" in str(busy.site.call("GET", "/v1/models")))
    script_answer(
        worker.engine, ANSWER, "The user asks about the sky. I should name the effect, and give figures."
    )
    tab.open("/playground?model=gemma-4b")
    expect(tab.say("Why is the sky blue?")).to_have_attribute("aria-busy", "false")
    yield "playground-markdown"


def team_walk(tab, busy):
    tab.open()
    tab.press("Sign out")
    tab.open("", busy.search_key)
    yield from (f"team-{name}" for name in screens(tab, [*TEAM_SCREENS, "keys"]))


def stale_walk(tab, busy):
    tab.open("/requests")
    tab.settle()
    tab.allow_failures("net::")
    busy.site.gateway.kill()
    expect(tab.text("These figures are old")).to_be_visible()
    yield "stale"
    tab.go("Batches")
    expect(tab.text("This could not be loaded")).to_be_visible()
    yield "error"


def busy_walk(tab, busy):
    yield from admin_walk(tab, busy)
    yield from dialog_walk(tab)
    for walk in (playground_walk, markdown_walk, team_walk, stale_walk):
        yield from walk(tab, busy)
