"""Takes a picture of every screen and dialog: empty and busy, wide and narrow, light and dark.

python -m tests.console.screenshots FOLDER [SECONDS OF TRAFFIC BEFORE THE FIRST BUSY PICTURE]
"""

import contextlib
import math
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.console import tour
from tests.console.browser import NARROW, WIDE, Tab, chromium
from tests.console.site import Site
from tests.support.rig import Rig
from tests.support.servers import RedisServer


@contextlib.contextmanager
def new_site(browser):
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder))
        try:
            rig.use(RedisServer, "--appendonly", "yes")
            site = Site(rig)
            with contextlib.closing(Tab(browser, site.url)) as tab:
                yield site, tab
        finally:
            rig.close(check_leaks=False)


def send_traffic(busy):
    """Swells and ebbs, until the gateway goes."""
    with contextlib.suppress(OSError):
        while True:
            key = random.choice([busy.search_key, busy.search_key, busy.support_key])
            prompt = [{"role": "user", "content": f"{random.random()} " * random.randint(2, 14)}]
            busy.site.submit(key=key, model="chat", messages=prompt, max_tokens=random.randint(40, 140))
            time.sleep(random.expovariate(7 + 3 * math.sin(time.monotonic() / 12)))


def photograph(tab, path):
    tab.settle()
    for size, viewport in (("narrow", NARROW), ("wide", WIDE)):
        tab.page.set_viewport_size(viewport)
        for theme in ("dark", "light"):
            tab.use_theme(theme)
            tab.page.screenshot(path=f"{path}.{size}.{theme}.png", full_page=not tab.dialog.count())
    print(path.name, *tab.problems, flush=True)
    tab.problems.clear()


def main(folder, seconds="30"):
    with chromium() as browser:
        with new_site(browser) as (_, tab):
            for name in tour.empty_walk(tab):
                photograph(tab, Path(folder, f"empty-{name.replace('/', '-')}"))
        with new_site(browser) as (site, tab):
            busy = tour.BusyFabric(site, pace=0.025)
            threading.Thread(target=send_traffic, args=(busy,), daemon=True).start()
            # The queue is sampled only while someone watches.
            tab.open("/fleet", site.admin_key)
            tab.page.wait_for_timeout(float(seconds) * 1000)
            photograph(tab, Path(folder, "steady-fleet"))
            tab.press("Sign out")
            for name in tour.busy_walk(tab, busy):
                photograph(tab, Path(folder, f"busy-{name}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
