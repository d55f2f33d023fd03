import pickle

import pytest

import fabric
from tests.support import free_port


@pytest.fixture
def nowhere(transport):
    """A client with no Redis or gateway: what it refuses, it refuses without asking."""
    at = f"127.0.0.1:{free_port()}"
    url, key = (f"redis://:hunter2@{at}", None) if transport == "redis" else (f"http://{at}", "hunter2")
    with fabric.Client(url, api_key=key) as client:
        yield client


@pytest.mark.parametrize("method", ["generate", "stream", "submit"])
@pytest.mark.parametrize(
    ("prompt", "keywords", "named"),
    [
        (None, {}, "prompt"),
        (b"hi", {}, "prompt"),
        ([], {}, "prompt"),
        ({"role": "user", "content": "hi"}, {}, "list"),
        (["hi"], {}, r"messages\[0\]"),
        ([{"content": "hi"}], {}, "role"),
        ([{"role": "user", "content": "hi"}, {"role": "user"}], {}, r"messages\[1\].*content"),
        ([{"role": "user", "content": 1}], {}, "content"),
        ("half \ud83d", {}, "Unicode"),
        ("hi", {"temperature": float("nan")}, "JSON"),
        ("hi", {"stop": object()}, "JSON"),
        ("hi", {"messages": [{"role": "user", "content": "ho"}]}, "not both"),
        ("hi", {"model": 7}, "model"),
        ("hi", {"model": ""}, "model"),
        ("hi", {"system": ["x"]}, "system"),
        ("hi", {"json": "yes"}, "json"),
        ("hi", {"extra_body": [1]}, "extra_body"),
        ("hi", {"timeout": -1}, "timeout"),
        ("hi", {"timeout": float("nan")}, "timeout"),
        ("hi", {"timeout": "5"}, "timeout"),
        ("hi", {"priority": 1.5}, "priority"),
        ("hi", {"max_attempts": 0}, "max_attempts"),
        ("hi", {"requires": [1]}, "requires"),
        ("hi", {"tenant": "\ud83d"}, "Unicode"),
    ],
)
def test_a_mistake_is_named(nowhere, method, prompt, keywords, named):
    with pytest.raises(fabric.InvalidRequest, match=named):
        getattr(nowhere, method)(prompt, **keywords)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda client: client.generate("hi", stream=True),
        lambda client: client.stream("hi", stream_options=1),
        lambda client: client.embed([]),
        lambda client: client.embed(None),
        lambda client: client.request("v1/rerank", {}),
        lambda client: client.request("/x\r\nHost: y", {}),
        lambda client: client.request("/x", b"", top_n=1),
        lambda client: client.request("/x", b"", content_type="a\r\nb: c"),
        lambda client: client.available("m", requires=7),
        lambda client: client.job("x").result(timeout=-1),
        lambda client: client.job("x").stream(after=3),
        lambda client: client.job("x").cancel(reason=7),
        lambda _: fabric.Client("ftp://127.0.0.1"),
        lambda _: fabric.Client(["http://a", "redis://b"]),
        lambda _: fabric.Client("http://a", api_key="two\nlines"),
        lambda _: fabric.Client("redis://a", api_key="fk-1"),
        lambda _: fabric.Client(prority=1),
        lambda _: fabric.Client(max_body="1M"),
        lambda _: fabric.Client("redis://a", redis="redis://b"),
    ],
)
def test_other_mistakes(nowhere, mistake):
    with pytest.raises(fabric.InvalidRequest):
        mistake(nowhere)


def test_nothing_answers(nowhere):
    with pytest.raises(fabric.BusUnavailable, match=r"127\.0\.0\.1") as caught:
        nowhere.generate("hi", model="m")
    assert "hunter2" not in str(caught.value)
    assert nowhere.available("m") is False


@pytest.mark.standalone
def test_a_wrong_password_is_not_shown(pool):
    url = pool.url.replace("//", "//nobody:hunter2@")
    with fabric.Client(url) as client, pytest.raises(fabric.BusUnavailable) as caught:
        client.generate("hi", model="m")
    assert "hunter2" not in str(caught.value)


def test_an_unknown_or_unnamed_model_lists_the_known_ones(client):
    with pytest.raises(fabric.UnknownModel, match=r"\be\b.*\bm\b"):
        client.stream("hi", model="other")
    with pytest.raises(fabric.FabricError, match=r"\be\b.*\bm\b"):
        client.generate("hi")


def test_an_oversized_body_or_undeclared_route_reaches_no_engine(client, engine):
    with pytest.raises(fabric.InvalidRequest, match="32"):
        client.generate("x" * 2**25, model="m")
    with pytest.raises(fabric.InvalidRequest, match="/undeclared"):
        client.request("/undeclared", {}, model="m")
    assert engine.requests() == []


def test_the_limit_on_a_body_can_be_set(url, engine):
    with fabric.Client(url, max_body=200) as client:
        assert client.generate("a", model="m").text
        with pytest.raises(fabric.InvalidRequest, match="limit is 200"):
            client.generate("a" * 200, model="m")


@pytest.mark.parametrize("id", ["", "nonsense", "0-" + "a" * 32, "{0}*", "é\ud83d", "9" * 5000, None])
def test_a_job_that_does_not_exist(client, id):
    job = client.job(id)
    for use in (job.status, job.result, job.stream, job.cancel):
        with pytest.raises(fabric.JobNotFound):
            use()


def test_a_cursor_that_is_not_one(client):
    with pytest.raises(fabric.InvalidRequest, match="cursor"):
        list(client.submit("hi", model="m").stream(after="nonsense"))


@pytest.mark.parametrize(
    "error",
    [
        fabric.JobTimeout("late", job_id="j"),
        fabric.EngineError("no", job_id="j", status=400, body=b"why", content_type="text/plain"),
        fabric.StreamInterrupted("cut", job_id="j", text="so far"),
    ],
)
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("name", ["a,b", " a"])
def test_a_capability_that_http_would_change_is_refused(name):
    with (
        fabric.Client(f"http://127.0.0.1:{free_port()}") as client,
        pytest.raises(fabric.InvalidRequest, match="comma"),
    ):
        client.generate("hi", requires=[name])
