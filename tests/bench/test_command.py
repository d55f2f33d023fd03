"""`fabric bench`, as a user runs it."""

import json

import pytest
from typer.testing import CliRunner

from fabric.cli import build
from fabric.errors import FabricError
from tests.support import free_port


def bench(*args):
    return CliRunner().invoke(build(), ["bench", *map(str, args)], catch_exceptions=False)


def test_a_sweep_of_the_fabric(rig):
    engine = rig.engine(pace=0.005)
    rig.worker(engine)
    done = rig.cli("bench", "--concurrency", "1,4", "--requests", 8, "--max-tokens", 5, "--json")
    assert done.returncode == 0, done.stderr
    runs = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(run["concurrency"], run["succeeded"], run["tokens"]) for run in runs] == [(1, 8, 40), (4, 8, 40)]
    assert all(0 < run["first_token_ms"]["p99"] <= run["latency_ms"]["p99"] for run in runs)
    assert engine.stats().requests == 1 + 16


def test_a_table_and_a_plot_of_a_url(rig, tmp_path):
    engine, plot = rig.engine(api_key="secret"), tmp_path / "sweep.svg"
    load = [
        "--rate",
        "200,400",
        "--duration",
        0.05,
        "--max-tokens",
        3,
        "--extra-body",
        '{"ignore_eos": true}',
    ]
    done = bench("--url", f"{engine.url}/v1/", "--api-key", "secret", *load, "--plot", plot)
    assert done.exit_code == 0
    assert all(words in done.stdout for words in ("200/s", "400/s", "first token", "inter-token", "p99"))
    assert "Run 2 of 2" in done.stderr
    assert "Time to first token" in plot.read_text()
    assert all(request.json["ignore_eos"] for request in engine.requests())


def test_failures_are_named_and_set_the_exit_status(rig):
    engine = rig.engine()
    engine.reply("busy\x1b[2J", status=503, when='"max_tokens": 7', times=None)
    done = bench("--url", engine.url, "--requests", 3, "--max-tokens", 7)
    assert done.exit_code == 1
    assert "3 failed: HTTP 503: busy\\x1b[2J" in done.stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--concurrency", "0"], "--concurrency"),
        (["--concurrency", "1.5"], "--concurrency"),
        (["--rate", "nan"], "--rate"),
        (["--rate", "1", "--concurrency", "1"], "not both"),
        (["--duration", "-1"], "--duration"),
        (["--extra-body", "[]"], "--extra-body"),
        (["--plot", "sweep.txt"], ".svg"),
        (["--plot", "nowhere/sweep.svg"], "folder"),
        (["--url", "localhost:8000"], "http://"),
        (["--model", "other"], "404"),
        (["--model", "m", "--api-key", "a\nb"], "Cannot send"),
        ([], "m, n"),
    ],
)
def test_a_mistake_is_found_before_any_load(rig, flags, named):
    engine = rig.engine(models=["m", "n"])
    with pytest.raises(FabricError, match=named):
        bench("--url", engine.url, *flags)
    assert engine.stats().finished == 0


def test_a_server_that_is_down_is_named_without_its_password():
    with pytest.raises(FabricError, match="Cannot connect") as caught:
        bench("--url", f"http://me:hunter2@127.0.0.1:{free_port()}")
    assert "hunter2" not in str(caught.value)
