import shutil

import pytest

from tests.console.browser import AXE, Tab, chromium
from tests.console.site import Site


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright runs, no async test can."""
    if not (shutil.which("chromium") and AXE.exists()):
        pytest.skip("needs chromium on PATH, and the packages that `make test-console` installs")
    with chromium() as browser:
        yield browser


@pytest.fixture
def site(rig):
    return Site(rig)


@pytest.fixture
def tab(browser, site):
    """Any problem that it notes fails the test."""
    tab = Tab(browser, site.url)
    yield tab
    tab.close()
    assert tab.problems == []
