"""/v1/batches with nothing going wrong but the requests."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from fabric.gateway.batches.snapshot import SharedSnapshot
from fabric.gateway.batches.validation import MAX_DEPTH
from tests.batch_api.users import (
    CHAT,
    assert_all_answered,
    codes,
    completed,
    ended,
    hold,
    jsonl,
    request,
    requests,
    results,
    rewrite,
    start,
    upload,
    waiting,
)
from tests.support import until


@pytest.fixture
def engine(rig):
    engine = rig.engine(slots=4, pace=0)
    rig.worker(engine, "--capacity", 4)
    return engine


@pytest.fixture
def api(folder, engine):
    return folder.gateway().api


def test_the_whole_flow(store, engine):
    api = store.gateway().api
    engine.inject("status", status=400, when="refuse")
    created = start(api, [*requests(60), request(60, "refuse")], metadata={"é": "<b>"})
    assert (created.status, created.expires_at - created.created_at) == ("validating", 86_400)

    batch = ended(api, created)
    assert (batch.status, batch.model, batch.metadata) == ("completed", "m", {"é": "<b>"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.request_counts.to_dict() == {"total": 61, "completed": 60, "failed": 1}
    output, errors = results(api, batch)
    assert {(line["response"]["status_code"], line["error"]) for line in output.values()} == {(200, None)}
    assert (errors["r60"]["response"]["status_code"], codes(errors)) == (400, {"engine_error"})
    usages = [line["response"]["body"]["usage"] for line in output.values()]
    assert batch.usage.input_tokens == sum(usage["prompt_tokens"] for usage in usages)
    assert batch.usage.total_tokens == sum(usage["total_tokens"] for usage in usages)
    assert list(api.batches.list()) == [batch]
    assert engine.stats().requests == 61
    with pytest.raises(openai.ConflictError, match="it is completed"):
        api.batches.cancel(batch.id)

    files = list(api.files.list())
    assert sorted(file.purpose for file in files) == ["batch", "batch_output", "batch_output"]
    for file in files:
        assert len(api.files.content(file.id).content) == file.bytes
        api.files.delete(file.id)
    until(lambda: not store.paths())


def test_a_file_as_windows_saves_it_gives_the_same_result(api):
    lines = jsonl(requests(3)).replace(b"\n", b"\r\n\r\n")
    assert_all_answered(api, start(api, b"\xef\xbb\xbf" + lines + b" \t\n" + jsonl([request(3)]).strip()), 4)


def test_lines_may_be_longer_than_a_chunk_of_the_store(api):
    assert_all_answered(
        api, start(api, [request(n, "x" * size) for n, size in enumerate([9, 5_000_000, 9])]), 3
    )


def test_a_line_need_not_name_the_only_model_and_is_never_streamed(api):
    lines = [request(0, model=None), request(1, stream=True, stream_options={"include_usage": True})]
    assert_all_answered(api, start(api, [*lines, request(2, stream=1), request(3, stream="true")]), 4)


@pytest.mark.parametrize(
    ("url", "body", "field"),
    [
        ("/v1/embeddings", {"input": "a"}, "data"),
        ("/v1/completions", {"prompt": "a"}, "choices"),
        ("/v1/responses", {"input": "a"}, "output"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3}, "content"),
    ],
)
def test_other_endpoints(api, url, body, field):
    batch = ended(
        api, start(api, [{"custom_id": "a", "url": url, "body": {"model": "m"} | body}], endpoint=url)
    )
    output, _ = results(api, batch)
    assert output["a"]["response"]["body"][field]
    assert batch.usage.input_tokens


def test_any_reply_becomes_one_line_of_json(api, engine):
    replies = [b'{\r\n "a": [1.50, "\\n"]\n}\n', '{"a": "é\u2028"}'.encode(), b'{"a": -Infinity}']
    for number, reply in enumerate(replies):
        engine.reply(reply, content_type="application/json", when=f"<{number}>")
    ids = ['"body":null', "\u2028", "%b"]
    lines = [{"custom_id": id, "url": "/score", "body": {"text": f"<{n}>"}} for n, id in enumerate(ids)]
    output, _ = results(api, ended(api, start(api, lines, endpoint="/score")))
    assert [output[id]["response"]["body"] for id in ids] == list(map(json.loads, replies))


def test_bad_lines_are_named_and_nothing_runs(api, engine):
    lines = [request(1), request(1), request(2) | {"url": "/v1/embeddings"}, request(3, model="other"), {}]
    batch = ended(api, start(api, b"\n" + jsonl(lines) + b"{oops\n" + '{"é":1}'.encode("latin-1")))
    assert (batch.status, batch.output_file_id, batch.request_counts.total) == ("failed", None, 0)
    assert batch.failed_at
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (3, "duplicate_custom_id"),
        (4, "invalid_url"),
        (5, "model_not_found"),
        (6, "invalid_request"),
        *((line, "invalid_json_line") for line in (7, 8)),
    ]
    assert "first on line 2" in batch.errors.data[0].message
    assert "UTF-8" in batch.errors.data[-1].message
    assert engine.stats().requests == 0


def test_valid_json_that_is_no_request_is_not_called_invalid_json(api):
    lines = [request(0) | {"method": "GET"}, request(1, messages=None), request(2) | {"custom_id": "x" * 513}]
    assert [error.code for error in ended(api, start(api, lines)).errors.data] == ["invalid_request"] * 3


def test_a_lone_surrogate_is_named(api):
    lines = [request(n, text) for n, text in enumerate(["\ud83d", "😀\ude00 a", "\ud83d😀"])]
    cut_short = jsonl([request(3, "😀 \\ud83d")])[:-3]
    errors = ended(api, start(api, jsonl(lines) + cut_short)).errors.data
    assert ["lone surrogate" in error.message for error in errors] == [True, True, True, False]


def test_a_file_that_is_no_batch_gets_few_errors_that_name_the_cause(folder, engine):
    api = folder.gateway("--max-body", 2_000_000).api
    for content, count, words in [
        (b"", 1, "no requests"),
        (b"\r\n\r\n", 1, "no requests"),
        (jsonl(requests(9)).decode().encode("utf-16"), 1, "UTF-16"),
        (json.dumps(requests(9)).encode(), 1, "no [ ] around them"),
        (jsonl(requests(9)).replace(b"\n", b"\r"), 1, "end in CR alone"),
        (b"a,b\n" * 1000, 100, "not one JSON object"),
        (b"x" * 3_000_000, 1, "--max-body"),
        (jsonl([request(0, stop=[0] * 500_001)]), 1, "commas and brackets"),
    ]:
        errors = ended(api, start(api, content)).errors.data
        assert len(errors) == count
        assert words in errors[0].message


def test_a_bad_call_is_refused_and_makes_no_batch(api):
    good = {"input_file_id": upload(api, b"x").id, "endpoint": CHAT, "completion_window": "24h"}
    for change, words in [
        ({"endpoint": "/v1/files"}, "`endpoint` must be one of"),
        *(({"completion_window": window}, "up to 14d") for window in ("15d", "0s", "24", "-1h", "1h\n")),
        ({"metadata": {str(n): "" for n in range(17)}}, "metadata"),
        ({"metadata": {"a": "x" * 513}}, "metadata"),
        ({"metadata": {"a": 1}}, "metadata"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 10**8}}, "--file-expiry"),
        ({"input_file_id": upload(api, b"x", purpose="user_data").id}, "purpose must be 'batch'"),
        ({"extra_headers": {"X-Fabric-Priority": "high"}}, "priority"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            api.batches.create(**good | change)
    with pytest.raises(openai.NotFoundError, match="no file"):
        api.batches.create(**good | {"input_file_id": "file-nope"})
    with pytest.raises(openai.NotFoundError, match="no batch"):
        api.batches.retrieve(good["input_file_id"])
    assert list(api.batches.list()) == []


def test_batches_are_listed_in_pages_with_the_newest_first(api):
    ids = [start(api, b"").id for _ in range(5)][::-1]
    page = api.batches.list(limit=2)
    assert ([batch.id for batch in page.data], page.has_more) == (ids[:2], True)
    assert [batch.id for batch in page] == ids
    assert not api.batches.list(after=ids[2], limit=2).has_more


def test_a_repeated_create_gets_the_same_batch(api):
    file = upload(api, jsonl(requests(3)))

    def create(window="24h"):
        options = {"endpoint": CHAT, "completion_window": window, "extra_headers": {"Idempotency-Key": "k"}}
        return api.batches.create(input_file_id=file.id, **options)

    with ThreadPoolExecutor() as threads:
        batches = list(threads.map(create, ["24h"] * 6))
    assert {batch.id for batch in batches} == {batch.id for batch in api.batches.list()} == {batches[0].id}
    assert_all_answered(api, batches[0], 3)
    api.files.delete(file.id)
    assert create().status == "completed"
    with pytest.raises(openai.BadRequestError, match="different batch"):
        create("1h")


@pytest.mark.standalone
def test_a_slow_line_holds_up_no_other_and_finished_jobs_leave_redis(rig, api, engine):
    hold(engine)
    batch = start(api, requests(200, held=[0]))
    assert completed(api, batch, 199).status == "in_progress"
    until(lambda: len(rig.redis.client.keys("fabric:1:{0}:job:*")) == 1)
    engine.release()
    assert_all_answered(api, batch, 200)


def test_its_input_may_be_deleted_while_it_runs(folder, api, engine):
    hold(engine)
    batch = start(api, [request(n, f"wait {'x' * 200_000}") for n in range(30)])
    api.files.delete(batch.input_file_id)
    assert list(api.files.list()) == []
    engine.release()
    assert_all_answered(api, batch, 30)
    until(lambda: not any(batch.input_file_id in path for path in folder.paths()))


def test_a_cancel_keeps_what_was_done_and_frees_the_engine(api, engine):
    hold(engine)
    batch = completed(api, start(api, requests(700, held=range(20, 700))), 20)
    assert api.batches.cancel(batch.id).status == "cancelling"
    batch = ended(api, batch)
    assert batch.status == api.batches.cancel(batch.id).status == "cancelled"
    assert batch.cancelling_at <= batch.cancelled_at
    output, errors = results(api, batch)
    assert (set(output), codes(errors)) == ({f"r{n}" for n in range(20)}, {"batch_cancelled"})
    until(lambda: not engine.stats().running)


def test_an_expired_batch_keeps_what_was_done(rig, api, engine):
    hold(engine)
    batch = completed(api, start(api, requests(50, held=range(20, 50)), completion_window="90s"), 20)
    assert batch.expires_at - batch.created_at == 90
    rewrite(rig, batch.id, expires=1)
    batch = ended(api, batch)
    assert (batch.status, bool(batch.expired_at), batch.completed_at) == ("expired", True, None)
    output, errors = results(api, batch)
    assert (len(output), codes(errors)) == (20, {"batch_expired"})
    until(lambda: not engine.stats().running)


def test_it_waits_for_a_worker_until_its_window_has_passed(rig, api, engine):
    gpu = {"extra_headers": {"X-Fabric-Requires": "gpu"}}
    assert ended(api, start(api, requests(3), completion_window="1s", **gpu)).status == "expired"
    batch = waiting(api, start(api, requests(20), **gpu), "No worker is ready for m + gpu")
    rig.worker(rig.engine(), "--capability", "gpu")
    assert assert_all_answered(api, batch, 20).waiting_for is None
    assert engine.stats().requests == 0


def test_it_gives_way_to_an_interactive_request(api, engine):
    hold(engine)
    batch = start(api, requests(20, held=range(20)))
    until(lambda: engine.stats().held == 4)
    assert api.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}]).choices
    engine.release()
    assert_all_answered(api, batch, 20)


def test_a_line_may_be_nested_only_so_deep_that_it_can_always_be_read_again(api):
    def nested(depth):
        return request(depth, deep=json.loads("[" * (depth - 2) + "]" * (depth - 2)))

    wide = request(0, wide=[[]] * 2 * MAX_DEPTH)
    [error] = ended(api, start(api, [wide, nested(MAX_DEPTH), nested(MAX_DEPTH + 1)])).errors.data
    assert (error.line, error.code) == (3, "invalid_json_line")
    assert ended(api, start(api, [wide, nested(MAX_DEPTH)])).request_counts.completed == 2


def test_batches_share_a_snapshot_of_the_fleet_while_it_is_fresh():
    async def snapshots(max_age):
        async def take():
            await asyncio.sleep(0)
            return object()

        shared = SharedSnapshot(take, max_age)
        return len(set(await asyncio.gather(*(shared.get() for _ in range(5)))))

    assert (asyncio.run(snapshots(3600)), asyncio.run(snapshots(0))) == (1, 5)
