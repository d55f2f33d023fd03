"""A real Chromium, and a tab of it that notes whatever a finished page must never do."""

import contextlib
import functools
import re
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import PATIENCE, until

AXE = Path(__file__).parents[2] / "console/node_modules/axe-core/axe.min.js"
WIDE, NARROW = {"width": 1440, "height": 900}, {"width": 390, "height": 844}

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
_REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) => console.error(`Violates ${event.violatedDirective}`));
"""
# A focus guard is hidden yet focusable by design: it passes the focus straight on, which axe cannot see.
_RUN_AXE = """async () => (await axe.run({ exclude: "[data-base-ui-focus-guard]" })).violations.map(
    ({ id, nodes }) => `${id}: ${nodes.map((node) => `${node.html} ${node.failureSummary}`).slice(0, 3)}`)"""


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)


class Tab:
    """`problems` has each console error, uncaught exception, policy violation and request to elsewhere."""

    def __init__(self, browser, origin):
        self.origin, self.problems, self.urls, self._allowed = origin, [], [], []
        self.context = browser.new_context(viewport=WIDE, reduced_motion="reduce")
        self.context.set_default_timeout(PATIENCE * 1000)
        self.context.add_init_script(_REPORT_VIOLATIONS)
        self.context.on("request", self._on_request)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.problems.append(f"Uncaught: {error}"))
        self.page.on("console", self._on_message)

    def allow_failures(self, *reasons):
        """Chromium logs each failed request as an error. A reason is a status, or a word like `net::`."""
        self._allowed += map(str, reasons)

    def open(self, path="", key=None):
        self.page.goto(f"{self.origin}/console{path}", wait_until="commit")
        if key:
            self.allow_failures(401)  # which is how the page learns that it needs a key
            self.sign_in(key)
            expect(self.page.get_by_role("main")).not_to_contain_text("No key?")

    def sign_in(self, key):
        self.field("API key").fill(key)
        self.press("Sign in")

    def go(self, screen):
        self.page.get_by_role("navigation", name="Screens").get_by_role("link", name=screen).click()
        expect(self.heading).to_have_text(screen)

    @property
    def heading(self):
        return self.page.get_by_role("heading", level=1)

    @property
    def dialog(self):
        return self.page.locator(".dialog")

    def text(self, text):
        return self.page.get_by_role("main").get_by_text(text)

    def button(self, name):
        """While a dialog is open, only its own buttons count, as for a screen reader."""
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def confirm(self, name):
        """Submits the dialog, and waits until the gateway has accepted it."""
        button = self.dialog.get_by_role("button", name=name, exact=True)
        button.click()
        expect(button).to_have_count(0)

    def field(self, label):
        return self.page.get_by_label(label, exact=True).and_(self.page.locator(":not([type=radio])"))

    def choose(self, option):
        self.page.get_by_role("radio", name=option, exact=True).check()

    def rows(self, table, text=None):
        return self.page.get_by_role("table", name=table, exact=True).locator("tbody tr", has_text=text)

    def act_on(self, row, action):
        self.press(f"Actions for {row}")
        self.page.get_by_role("menuitem", name=action, exact=True).click()

    def download(self, click):
        with self.page.expect_download() as download:
            click()
        return Path(download.value.path()).read_text(encoding="utf-8-sig")

    def say(self, message):
        """Sends a message in the playground, and returns its answer."""
        answers = self.page.get_by_role("article", name="Answer")
        self.field("Message").fill(message)
        before = answers.count()
        self.press("Send")
        return answers.nth(before)

    def until(self, condition):
        """Waits for something outside the page, while the page's events are still heard."""
        return until(lambda: self.page.evaluate("0") or condition())

    def use_theme(self, theme):
        self.page.emulate_media(color_scheme=theme)
        expect(self.page.locator("html")).to_have_attribute("data-theme", theme)

    def settle(self):
        expect(self.page.locator("h1")).to_have_count(1)
        expect(self.page.locator(".loading")).to_have_count(0)

    def accessibility_violations(self):
        """By all of axe-core's default rules, in light and in dark."""
        self.settle()
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(_axe_source())
        found = []
        for theme in ("dark", "light"):
            self.use_theme(theme)
            found += [f"{theme}: {violation}" for violation in self.page.evaluate(_RUN_AXE)]
        return found

    def close(self):
        self.context.close()

    def _on_request(self, request):
        self.urls.append(request.url)
        if not request.url.removeprefix("blob:").startswith(f"{self.origin}/"):
            self.problems.append(f"A request to {request.url}")

    def _on_message(self, message):
        failed = re.match(r"Failed to load resource: (.*)", message.text)
        excused = failed and any(reason in failed[1] for reason in self._allowed)
        if message.type == "error" and not excused:
            self.problems.append(f"{message.text} ({message.location['url']})")


@functools.cache
def _axe_source():
    return AXE.read_text()
