import pytest
from playwright.sync_api import expect

from tests.console import tour
from tests.console.browser import NARROW, WIDE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# The charts take their new width one frame after the page does.
OVERFLOWS = """async () => {
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    return document.documentElement.scrollWidth > innerWidth;
}"""


def problems_on(tab, walk):
    found = {}
    for name in walk:
        found[name] = tab.accessibility_violations()
        tab.page.set_viewport_size(NARROW)
        if tab.page.evaluate(OVERFLOWS):
            found[name].append("scrolls sideways on a narrow screen")
        tab.page.set_viewport_size(WIDE)
    return {name: problems for name, problems in found.items() if problems}


def test_every_screen_of_an_empty_fabric(tab):
    assert problems_on(tab, tour.empty_walk(tab)) == {}


def test_every_screen_and_dialog_of_a_busy_fabric(site, tab):
    assert problems_on(tab, tour.busy_walk(tab, tour.BusyFabric(site))) == {}


def test_the_checks_can_fail(tab):
    tab.open()
    tab.settle()
    tab.page.evaluate("""() => document.querySelector("main").insertAdjacentHTML(
        "beforeend", "<button></button><style>p {}</style>")""")
    assert "button-name" in str(tab.accessibility_violations())
    assert "Violates style-src-elem" in str(tab.problems)
    tab.problems.clear()


def test_a_keyboard_is_enough(site, tab):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(40):
            if target.evaluate("(element) => element === document.activeElement"):
                return
            keys.press("Tab")
        raise AssertionError(f"Tab never reaches {target}")

    site.worker("a")
    site.key("bot")
    keys = tab.page.keyboard
    tab.allow_failures(401)
    tab.open()
    expect(tab.field("API key")).to_be_focused()
    keys.type(f"{site.admin_key}\n")
    tab_to(tab.button("Skip to content"))
    keys.press("Enter")
    expect(tab.page.get_by_role("main")).to_be_focused()

    tab_to(tab.page.get_by_role("link", name="Keys"))
    keys.press("Enter")
    expect(tab.page).to_have_title("Keys · Fabric")
    expect(tab.page.get_by_role("main")).to_be_focused()
    tab_to(tab.button("Actions for bot"))
    keys.press("ArrowUp")
    expect(tab.page.get_by_role("menuitem", name="Revoke")).to_be_focused()
    keys.press("Enter")
    expect(tab.button("Go back")).to_be_focused()
    keys.press("Escape")
    expect(tab.button("Actions for bot")).to_be_focused()

    tab_to(tab.page.get_by_role("link", name="Playground"))
    keys.press("Enter")
    tab_to(tab.field("Message"))
    keys.type("One")
    keys.press("Shift+Enter")
    keys.type("Two\n")
    expect(tab.page.get_by_role("article", name="Answer")).to_contain_text("16 tokens")
    assert tab.page.get_by_role("article", name="Your message").text_content() == "One\nTwo"


def test_a_narrow_screen_has_a_menu_and_a_chosen_theme_stays(tab):
    tab.page.set_viewport_size(NARROW)
    tab.open()
    tab.press("Menu")
    tab.choose("Dark")
    tab.go("Batches")
    expect(tab.page.get_by_role("navigation", name="Screens")).to_be_hidden()
    tab.page.reload()
    expect(tab.page.locator("html")).to_have_css("color-scheme", "dark")
