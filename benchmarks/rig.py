"""What the benchmarks share: the tests' servers, size flags, gauges and a verdict."""

import argparse
import contextlib
import os
import platform
import re
import sys
import tarfile
import tempfile
from pathlib import Path

import psutil

from tests.support.rig import Rig

ROOT = Path(__file__).parent.parent
MB = 1e6
RELEASE = "0.1.0"
AOF = ("--appendonly", "yes", "--auto-aof-rewrite-percentage", 0)

psutil.cpu_times_percent()  # the next call gives the shares since this one


def flags(description, **defaults):
    """A flag for each default, of its type. A list takes several values."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in defaults.items():
        many = isinstance(default, list)
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default[0] if many else default),
            nargs="+" if many else None,
            default=default,
            help="default: %(default)s",
        )
    return parser.parse_args()


class Bench(Rig):
    """The tests' rig, with every engine in a process of its own, so that none shares the load's core."""

    def engine(self, **settings):
        return super().engine(process=True, **settings)

    def serve(self, engine, *flags, env=None):
        """A worker that uses all the engine's slots."""
        return self.worker(engine, "--capacity", engine.settings.slots, *flags, env=env)

    def version(self, name):
        """The environment in which `fabric` is a recorded release, or with "today" this checkout."""
        if name == "today":
            return {}
        with tarfile.open(ROOT / "tests/upgrade/releases" / name / "package.tar.xz") as tar:
            tar.extractall(self.folder / name, filter="data")
        return {"PYTHONPATH": str(self.folder / name)}


@contextlib.contextmanager
def bench():
    with tempfile.TemporaryDirectory(prefix="fabric-bench-") as folder:
        rig = Bench(Path(folder))
        try:
            yield rig
        finally:
            rig.close(check_leaks=False)


def _family(process):
    """A process and its children. None is this process alone: its children are what it measures."""
    if process is None:
        return [psutil.Process()]
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def cpu(process):
    """Seconds used so far, user and system."""
    return sum(times.user + times.system for times in (p.cpu_times() for p in _family(process)))


def redis_counters(redis):
    """Its CPU seconds, by its own count, which is finer than the system's; then AOF and network bytes."""
    info = redis.client.info("all")
    network = info["total_net_input_bytes"] + info["total_net_output_bytes"]
    return info["used_cpu_user"] + info["used_cpu_sys"], info.get("aof_current_size", 0), network


def memory(process):
    """Resident megabytes."""
    return sum(member.memory_info().rss for member in _family(process)) / MB


def hardware():
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    gigabytes = psutil.virtual_memory().total / 2**30
    software = f"{platform.system()}, Python {platform.python_version()}"
    return f"{cores} cores of {name}, {gigabytes:.0f} GiB, {software}"


def row(*cells):
    """A line of a Markdown table, printed as soon as it is known."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def verdict(bars):
    """Prints each (figure and its bar, whether it holds), then exits 0 only if all hold."""
    print(f"\nOn {hardware()}")
    if steal := getattr(psutil.cpu_times_percent(), "steal", 0):
        print(f"Steal time was {steal:.1f}%: the host ran other machines while this one had work")
    for figure, holds in bars:
        print("holds " if holds else "FAILS ", figure)
    sys.exit(not all(holds for _, holds in bars))
