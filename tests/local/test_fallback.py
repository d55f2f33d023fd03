"""The default model falls back to a second one when the hub does not have the first."""

import http.server
import re
import threading

import pytest

from fabric.local import cache, models
from fabric.local.models import FALLBACK, SMALL


class NotFound(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_error(404)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The paths asked of a hub that answers 404 to everything. The cache is empty."""
    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("FABRIC_CACHE_DIR", str(tmp_path / "cache"))
        yield server.paths
        server.shutdown()


@pytest.fixture
def put_in_cache(hub, monkeypatch):
    """Makes a model count as downloaded."""

    def put(model):
        with monkeypatch.context() as patch:
            patch.setattr(models, "_download", lambda *_: None)
            models.store(model)

    return put


def test_with_no_model_at_all_the_error_names_the_cause_and_the_flag(rig, hub):
    done = rig.cli("demo")
    assert done.returncode == 1
    assert f"Cannot fetch {SMALL}: the hub answered 404. Using {FALLBACK} instead" in done.stderr
    last = done.stderr.splitlines()[-1]
    assert last.startswith(f"fabric: Cannot fetch {FALLBACK}: the hub answered 404.")
    assert "--model" in last


def test_a_named_model_never_falls_back(rig, put_in_cache):
    put_in_cache(FALLBACK)
    done = rig.cli("demo", "--model", SMALL)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == f"fabric: Cannot fetch {SMALL}: the hub answered 404."
    assert FALLBACK not in done.stderr


def test_the_fallback_is_remembered_until_the_first_choice_is_fetched(hub, put_in_cache, capsys):
    put_in_cache(FALLBACK)
    assert models.default() == FALLBACK
    assert any(SMALL in path for path in hub)

    hub.clear()
    assert models.default() == FALLBACK
    assert not hub
    assert f"--model {SMALL}" in capsys.readouterr().err.splitlines()[-1]

    put_in_cache(SMALL)
    assert models.default() == SMALL


@pytest.fixture
def real_fallback():
    """distilgpt2's entry in the user's cache, and that cache's programs."""
    return models.store(FALLBACK), cache.root() / "programs"


@pytest.mark.real
def test_the_demo_fails_over_on_the_fallback(rig, real_fallback, hub):
    store, programs = real_fallback
    (cache.root() / "models").mkdir(parents=True)
    (cache.root() / "models" / store.name).symlink_to(store)
    (cache.root() / "programs").symlink_to(programs)
    done = rig.cli("demo")
    assert done.returncode == 0, done.stderr
    assert f"the hub answered 404. Using {FALLBACK} instead" in done.stderr
    assert done.stderr.endswith("took over and finished the answer.\n")
    assert len(re.findall(r"[a-z]{2,}", done.stdout)) > 10  # which words depends on the processor
