"""What /v1/models says, as the fleet changes."""

from tests.support import until

SITE = {"engine": {"kind": "vllm", "models": ["m", "other"]}, "worker": ["--health-interval", 0.1]}


def listed(web):
    return [card["id"] for card in web.get("/v1/models").json["data"]]


def test_a_model_has_its_engines_context_length(web):
    length = web.post({"model": "m", "prompt": "hi"}, path="/tokenize").json["max_model_len"]
    for card in web.get("/v1/models").json["data"][0], web.get("/v1/models/m").json:
        assert (card["max_model_len"], card["context_length"], card["max_input_tokens"]) == (length,) * 3


def test_tokenize_is_passed_on(web):
    assert web.post({"model": "m", "prompt": "hi"}, path="/tokenize").json["count"]


def test_a_deleted_model_is_unlisted_and_a_fleet_with_no_worker_still_lists(own_site):
    site = own_site(**SITE)
    assert listed(site.web) == ["m", "other"]
    site.engine.configure(models=["m"])
    until(lambda: listed(site.web) == ["m"])
    site.worker.terminate()
    until(lambda: not site.rig.fleet().workers)
    assert "m" in listed(site.web)
