"""Links within the project lead somewhere."""

from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import MANUAL, PAGES, Page


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_relative_links_resolve(page):
    broken = []
    for link in page.links():
        parts = urlsplit(link)
        target = page.path.parent / unquote(parts.path) if parts.path else page.path
        if parts.scheme:
            continue
        if not target.exists() or (
            parts.fragment and target.suffix == ".md" and parts.fragment not in Page(target).anchors()
        ):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    readme, *others = MANUAL
    assert not {str(page) for page in others} - {urlsplit(link).path for link in readme.links()}
