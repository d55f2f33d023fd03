"""Finding and fetching programs and models."""

import json
import shutil
import sys
import urllib.request

import pytest

from fabric.errors import FabricError, InvalidRequest
from fabric.local import cache, models, ollama, programs, valkey
from tests.support import free_port
from tests.support.engines import gguf

# Builds an entry, and stays halfway until the file `go` appears.
BUILDER = """
import pathlib, sys, time
from fabric.local import cache

def build(folder):
    (folder / sys.argv[1]).touch()
    print("halfway", flush=True)
    while not pathlib.Path("go").exists():
        time.sleep(0.01)

print("has", *[file.name for file in cache.entry("thing", build).glob("[!.]*")])
"""


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FABRIC_CACHE_DIR", str(tmp_path / "my cache"))


@pytest.fixture
def two_builders(rig, empty_cache):
    first = rig.process(sys.executable, "-c", BUILDER, "first")
    first.until(lambda: "halfway" in first.log)
    second = rig.process(sys.executable, "-c", BUILDER, "second")
    second.until(lambda: "Waiting for another process" in second.log)
    return first, second


def test_two_processes_build_an_entry_once(rig, two_builders):
    (rig.folder / "go").touch()
    for builder in two_builders:
        assert builder.wait() == 0
        assert builder.log.endswith("has first\n")


def test_an_entry_left_half_built_is_built_afresh(rig, two_builders):
    first, second = two_builders
    first.kill()
    (rig.folder / "go").touch()
    assert second.wait() == 0
    assert second.log.endswith("has second\n")


def test_an_unusable_cache_names_the_variable_that_moves_it(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FABRIC_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(FabricError, match="FABRIC_CACHE_DIR"):
        cache.entry("thing", print)


def test_programs_on_path_come_first_unless_too_old(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "fetch", lambda package: "fetched")
    for name, version, chosen in [
        ("redis-server", "6.0.16", "fetched"),
        ("redis-server", "7.0.15", tmp_path / "redis-server"),
        ("valkey-server", "10.0.0", tmp_path / "valkey-server"),
    ]:
        (tmp_path / name).write_text(f"#!/bin/sh\necho Redis server v={version} sha=00000000:0")
        (tmp_path / name).chmod(0o755)
        assert valkey.program() == str(chosen)


def test_the_missing_extra_is_named(monkeypatch, empty_cache):
    monkeypatch.setitem(sys.modules, "rattler", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for fetch in (lambda: programs.fetch(programs.VALKEY), lambda: models.store(models.SMALL)):
        with pytest.raises(FabricError, match="needs the `local` extra"):
            fetch()


def test_a_failed_download_is_one_line(rig, empty_cache):
    demo = rig.process(
        *(sys.executable, "-m", "fabric", "demo", "--model", "nobody/nothing"),
        env={"HF_ENDPOINT": rig.engine().url, "HF_HOME": str(rig.folder)},
    )
    assert demo.wait() == 1
    assert demo.log.splitlines()[-1].startswith("fabric: Cannot fetch nobody/nothing: ")
    assert "Traceback" not in demo.log


@pytest.mark.parametrize("model", ["./absent", "absent.GGUF", "--help", "two words", "a\nFROM b"])
def test_a_malformed_model_name_is_refused(model, empty_cache):
    with pytest.raises(InvalidRequest):
        models.store(model)


def test_a_gpt2_folder_without_its_weights_is_refused(empty_cache, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    with pytest.raises(InvalidRequest, match=r"Cannot read .* as GPT-2"):
        models.store(str(tmp_path))


@pytest.fixture
def weights(monkeypatch, tmp_path):
    """A real GGUF file. The cache is then empty, except that Ollama is at hand."""
    program, file = ollama.program(), gguf()
    monkeypatch.setattr(ollama, "program", lambda: program)
    monkeypatch.setenv("FABRIC_CACHE_DIR", str(tmp_path / "my cache"))
    return file


@pytest.mark.real
def test_a_gguf_file_is_served_under_its_name(weights, tmp_path):
    file, port = tmp_path / "My Model (v1.5).gguf", free_port()
    shutil.copy(weights, file)
    with (
        ollama.serve(models.store(str(file)), port),
        urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models") as reply,
    ):
        assert [model["id"] for model in json.load(reply)["data"]] == ["my-model-v1.5:latest"]


@pytest.mark.real
@pytest.mark.usefixtures("weights")
def test_a_failed_import_or_pull_quotes_ollamas_error(rig):
    (rig.folder / "junk.gguf").write_text("not a model")
    with pytest.raises(FabricError, match="`ollama create` exited with status 1: Error: "):
        models.store(str(rig.folder / "junk.gguf"))
    not_a_registry = rig.engine().url.removeprefix("http://")
    with pytest.raises(FabricError, match="`ollama pull` exited with status 1: Error: "):
        models.store(f"{not_a_registry}/owner/name:latest")
