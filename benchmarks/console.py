"""The console on a large fleet: how soon each screen is usable, and what ten open consoles cost Redis.

A screen is timed in a new browser profile, from its address to a page with nothing left loading. Redis's
CPU is all that it uses while the consoles are open, so it includes the sweeps that workers would run.
"""

import itertools
import time

from anyio.from_thread import start_blocking_portal

from benchmarks import large_fleet
from benchmarks.rig import bench, flags, header, redis_counters, row, verdict
from tests.console.browser import Tab, chromium
from tests.support.stage import Stage

TEAM = ("usage", "requests", "playground", "batches")
ADMIN = ("fleet", *TEAM, "models", "tenants", "keys", "audit")
FILTERS = ("state=running", "state=queued", "state=done", "model=small", "tenant=team-7")


def open_screen(browser, url, key, screen):
    """Returns the tab, and the seconds that it took."""
    tab = Tab(browser, url)
    tab.context.add_init_script(f"sessionStorage.setItem('fabric.key', '{key}')")
    began = time.monotonic()
    tab.open(f"/{screen}")
    tab.page.wait_for_function(
        "() => document.querySelector('main h1') && !document.querySelector('.loading')"
    )
    return tab, time.monotonic() - began


def time_screens(browser, url, admin, team, job):
    screens = [*ADMIN, *(f"requests?{each}" for each in FILTERS), f"requests/{job}"]
    header("screen", "key", "seconds")
    for key, screen in [*((admin, screen) for screen in screens), *((team, screen) for screen in TEAM)]:
        tab, seconds = open_screen(browser, url, key, screen)
        assert not tab.problems and "Sign in" not in tab.heading.inner_text(), tab.problems
        tab.close()
        row(screen.replace(job, "ID"), "admin" if key == admin else "team", f"{seconds:.2f}")
        yield seconds


def redis_share(rig, browser, url, key, screens, seconds):
    tabs = [open_screen(browser, url, key, s)[0] for s in itertools.islice(itertools.cycle(screens), 10)]
    before, began, calls = redis_counters(rig.redis)[0], time.monotonic(), -sum(len(t.urls) for t in tabs)
    tabs[0].page.wait_for_timeout(seconds * 1000)
    share = (redis_counters(rig.redis)[0] - before) / (time.monotonic() - began)
    for tab in tabs:
        assert not tab.problems, tab.problems
        calls += len(tab.urls)
        tab.close()
    return share, calls / seconds


def main(args):
    sizes = {name: getattr(args, name) for name in ("workers", "queued", "keys", "ended", "days")}
    with (
        bench() as rig,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Stage(rig.url)) as stage,
    ):
        admin, team = portal.call(lambda: large_fleet.fill(stage, **sizes))
        job, url = portal.call(stage.submit), rig.gateway("--files", rig.folder / "files").url
        with chromium() as browser:
            slowest = max(time_screens(browser, url, admin, team, job))
            header("ten consoles, on", "calls/s", "Redis CPU")
            shares = []
            for name, screens in {
                "each screen in turn": ADMIN,
                "Fleet": ["fleet"],
                "Requests": ["requests"],
                "Requests, with six filters": ["requests", *(f"requests?{each}" for each in FILTERS)],
            }.items():
                share, calls = redis_share(rig, browser, url, admin, screens, args.seconds)
                row(name, f"{calls:.1f}", f"{share:.2%}")
                shares.append(share)
    return [
        (f"the slowest screen takes {slowest:.2f} s (bar 2)", slowest <= 2),
        (f"ten consoles cost Redis at most {max(shares):.2%} of a core (bar 2%)", max(shares) < 0.02),
    ]


if __name__ == "__main__":
    verdict(
        main(flags(__doc__, workers=500, queued=100_000, keys=1000, ended=50_000, days=397, seconds=60.0))
    )
