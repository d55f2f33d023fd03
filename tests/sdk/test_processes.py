"""The module's functions in the life of a process: threads, loops, fork, Ctrl-C and exit."""

import gc
import itertools
import signal
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

import fabric
from tests.support import until
from tests.support.waiting import PATIENCE


@pytest.fixture
def python(pool, engine, variables):
    def start(code):
        code = "import fabric\n" + textwrap.dedent(code)
        # Warnings are shown, but for the one that any fork gets in a process with threads.
        flags = "-W", "default", "-W", "ignore:This process:DeprecationWarning"
        return pool.process(sys.executable, *flags, "-c", code, env=variables)

    return start


def test_the_functions_work_in_racing_threads_and_in_a_running_loop(python):
    script = python("""
        import asyncio, concurrent.futures, threading

        async def cell():
            with concurrent.futures.ThreadPoolExecutor(8) as threads:
                assert all(threads.map(lambda prompt: fabric.generate(prompt, model="m").text, "abcdefgh"))
            assert fabric.job(fabric.submit("hi", model="m").id).result().text
            assert list(fabric.stream("hi", model="m")) and list(fabric.map(["hi"], model="m"))
            assert fabric.embed("a", model="e").vectors and fabric.available("m") and fabric.workers()

        asyncio.run(cell())
        print([thread.name for thread in threading.enumerate()].count("fabric"))
    """)
    assert (script.wait(), script.log) == (0, "1\n")


def test_an_async_client_and_its_jobs_outlive_an_event_loop(python):
    script = python("""
        import asyncio, gc, warnings
        warnings.simplefilter("ignore", ResourceWarning)  # a loop that has ended cannot close its sockets

        client = fabric.AsyncClient()
        job = asyncio.run(client.submit("hi", model="m"))
        for _ in range(3):
            assert asyncio.run(client.generate("hi", model="m")).text and asyncio.run(job.result()).text
        asyncio.run(client.close())
        gc.collect()
    """)
    assert (script.wait(), script.log) == (0, "")


def test_a_forked_child_has_its_own_client_and_leaves_its_parents_alone(python, engine):
    engine.inject("hold", after=2, when="parent")
    script = python("""
        import gc, multiprocessing, os, sys, functools
        from fabric.testing import read

        stream = fabric.stream("parent", model="m")
        next(stream)
        if not os.fork():
            assert fabric.generate("child", model="m").text
            try:
                list(stream)
            except fabric.InvalidRequest:
                del stream
                gc.collect()
                sys.exit(0)
            sys.exit(1)
        assert os.wait()[1] == 0
        with multiprocessing.get_context("fork").Pool(2) as processes:
            assert all(r.text for r in processes.map(functools.partial(fabric.generate, model="m"), "abc"))
        print("forked", flush=True)
        print(read(stream.result().text).tokens)
    """)
    script.until(lambda: "forked" in script.log)
    engine.release()
    assert (script.wait(), script.log) == (0, "forked\n16\n")


@pytest.mark.parametrize(
    "call",
    ['generate("hi", model="m")', 'stream("hi", model="m").result()', 'map(["hi"], model="m").__next__()'],
)
def test_ctrl_c_cancels_the_job_and_the_client_goes_on(python, engine, call):
    engine.inject("hold", after=1)
    engine.inject("hold", when="next")
    script = python(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            fabric.{call}
        except KeyboardInterrupt:
            print(fabric.generate("next", model="m").finish_reason)
    """)
    script.until(lambda: engine.stats().held)
    script.signal(signal.SIGINT)
    script.until(lambda: engine.stats().aborted and engine.stats().held)
    engine.release()
    assert script.wait() == 0
    assert script.log in ("stop\n", "length\n")


@pytest.mark.parametrize("call", ['generate("hi", model="m")', 'stream("hi", model="m").result()'])
def test_ctrl_c_is_noticed_though_it_does_not_wake_the_waiting_thread(python, engine, call):
    """A signal that comes just before a wait begins does not end it. Nor does one for another thread."""
    engine.inject("hold", after=1)
    script = python(f"""
        import signal
        fabric.workers()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # so the client's thread gets it
        try:
            fabric.{call}
        except KeyboardInterrupt:
            print("interrupted")
    """)
    script.until(lambda: engine.stats().held)
    script.signal(signal.SIGINT)
    assert (script.wait(), script.log) == (0, "interrupted\n")
    until(lambda: engine.stats().aborted)


class CtrlC:
    """A profile function that interrupts after the nth call of a C function, where a signal's handler runs.

    First it lets the client's loop get ahead, as it would while this thread waits for a core.
    """

    def __init__(self, portal, nth):
        self._portal, self._left = portal, nth
        self.reached_the_wait = False

    def __call__(self, frame, event, function):
        self._left -= event == "c_return"
        timed_out = event == "c_exception" and isinstance(function.__self__, SimpleQueue)
        self.reached_the_wait = timed_out and self._left > 0
        if self._left == 0 or self.reached_the_wait:
            self._portal.call(self._portal.client.workers)
            raise KeyboardInterrupt  # which also removes the profile function


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda client: client.generate("hi", model="m"), id="generate"),
        pytest.param(lambda client: client.stream("hi", model="m").result(), id="result"),
        pytest.param(lambda client: list(client.stream("hi", model="m")), id="loop"),
        pytest.param(lambda client: list(client.map(["hi"], model="m")), id="map"),
    ],
)
def test_ctrl_c_at_any_point_of_a_call_leaves_no_job_behind(client, engine, call):
    engine.inject("hold", times=None, when='"hi"')
    client.generate("warm up", model="m")
    interrupts = []  # with their tracebacks, which a notebook keeps too
    gc.disable()  # an interrupt inside some other object's finalizer would be swallowed
    try:
        for nth in itertools.count(1):
            ctrl_c = CtrlC(client.portal, nth)
            with pytest.raises(KeyboardInterrupt) as interrupt:
                sys.setprofile(ctrl_c)
                call(client)
            interrupts.append(interrupt)
            if ctrl_c.reached_the_wait:
                break
    finally:
        sys.setprofile(None)
        gc.enable()
    assert client.generate("next", model="m", priority=-1, timeout=PATIENCE).text
    until(lambda: not engine.stats().running)


@pytest.mark.parametrize("owner", ["fabric", "fabric.Client()"])
def test_exit_is_clean_and_cancels_an_open_stream(python, engine, owner):
    engine.inject("hold", after=2)
    script = python(f"""
        chunks = iter({owner}.stream("hi", model="m"))
        next(chunks)
    """)
    assert (script.wait(), script.log) == (0, "")
    until(lambda: engine.stats().aborted, timeout=20)  # a caller that just vanishes is given 30 s


def test_closing_a_client_ends_its_calls_in_other_threads(client, engine):
    engine.inject("hold", after=1, times=2)
    with ThreadPoolExecutor() as threads:
        calls = (
            threads.submit(client.generate, "a", model="m"),
            threads.submit(list, client.stream("b", model="m")),
        )
        until(lambda: engine.stats().held == 2)
        client.close()
        assert [type(call.exception()) for call in calls] == [fabric.JobCancelled] * 2
    until(lambda: engine.stats().aborted == 2)
    with pytest.raises(fabric.InvalidRequest, match="closed"):
        client.workers()


def test_a_dropped_client_takes_its_thread_along(url):
    before = set(threading.enumerate())
    assert fabric.Client(url).workers()
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before)


def test_the_functions_follow_a_change_of_the_environment(python):
    script = python("""
        import os
        name = "FABRIC_URL" if "FABRIC_URL" in os.environ else "FABRIC_REDIS_URL"
        url, os.environ[name] = os.environ[name], "nonsense"
        try:
            fabric.workers()
        except fabric.InvalidRequest:
            os.environ[name] = url
            print(len(fabric.workers()))
    """)
    assert (script.wait(), script.log) == (0, "1\n")


def test_the_sdk_needs_no_uvloop_and_loads_nothing_heavy(pool, engine):
    code = """if True:
        import sys, threading
        sys.modules["uvloop"] = None
        import fabric
        assert threading.active_count() == 1
        assert fabric.generate("hi", model="m").text
        heavy = "aiohttp httptools typer rich tqdm prometheus_client".split()
        ours = [f"fabric.{name}" for name in "worker gateway cli local bench batch testing".split()]
        print([name for name in heavy + ours if name in sys.modules])
    """
    script = pool.process(sys.executable, "-c", code, env={"FABRIC_REDIS_URL": pool.url})
    assert (script.wait(), script.log) == (0, "[]\n")
