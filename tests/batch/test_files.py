"""The two files, with no fabric behind them."""

import itertools
import json
from pathlib import Path

import pytest

from fabric.batch.output import BatchOutput
from fabric.batch.source import BatchInput, jsonl_entries
from fabric.core.session import MAX_BODY
from fabric.errors import EngineError, InvalidRequest, JobTimeout
from fabric.protocol.batch import outcome

CHAT = {"model": "m", "messages": [{"role": "user", "content": "漢字 é\u2028😀"}], "novel": [1]}
OPENAI = {"custom_id": "é-1", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}
CLEAN = json.dumps(OPENAI, ensure_ascii=False) + '\n{"prompt": "b"}\n{"prompt": "c", "max_tokens": 2}\n'


@pytest.fixture
def load(tmp_path):
    sources = []

    def load(content=CLEAN, model="x", max_tokens=9):
        path = tmp_path / "in.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        flags = {"model": model, "max_tokens": max_tokens, "complain": load.complaints.append}
        sources.append(BatchInput(path, jsonl_entries(path), **flags))
        return sources[-1]

    load.complaints = []
    yield load
    for source in sources:
        source.close()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def test_flags_fill_in_only_what_a_line_leaves_out(load):
    assert [(line.custom_id, json.loads(line.request.body)) for line in load()] == [
        ("é-1", CHAT | {"max_tokens": 9}),
        ("2", {"model": "x", "messages": [{"role": "user", "content": "b"}], "max_tokens": 9}),
        ("3", {"model": "x", "messages": [{"role": "user", "content": "c"}], "max_tokens": 2}),
    ]


def test_a_line_cannot_ask_for_a_stream(load):
    (line,) = load('{"prompt": "a", "stream": true, "stream_options": {}}', model=None, max_tokens=None)
    assert list(json.loads(line.request.body)) == ["messages"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \t\n\n"),
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.rstrip(),
        CLEAN.replace("é", "\\u00e9").replace(": ", " :  ").replace("POST", "post"),
    ],
)
def test_any_spelling_of_a_file_is_the_same_batch(load, text):
    clean, other = load(), load(text)
    assert (list(other), other.digest) == (list(clean), clean.digest)


def test_every_bad_line_is_named(load):
    lines = {
        '{"prompt": "cut': "JSON",
        '["prompt"]': "object",
        '{"promt": "a"}': "prompt",
        '{"prompt": 1}': "string",
        '{"prompt": "a", "top_p": NaN}': "JSON",
        '{"prompt": "\\ud83d"}': "lone surrogate",
        '{"prompt": "caf\udce9"}': "UTF-8",
        '{"prompt": "a", "model": 1}': "model",
        '{"prompt": "a", "custom_id": "1"}': "duplicate custom_id '1', first on line 2",
        "[" * 100_000: "JSON",
        json.dumps(OPENAI | {"custom_id": None}): "custom_id",
        json.dumps(OPENAI | {"custom_id": 10**30}): "custom_id",
        json.dumps(OPENAI | {"method": "GET"}): "POST",
        json.dumps(OPENAI | {"url": "v1/embeddings"}): "/v1/",
        json.dumps(OPENAI | {"body": "hi"}): "body",
        json.dumps(OPENAI | {"body": {"model": "m"}}): "messages",
        json.dumps({"custom_id": "a", "body": CHAT}): 'no "url"',
    }
    with pytest.raises(InvalidRequest, match=f"{len(lines)} bad lines"):
        load("\n".join(["", '{"prompt": "good"}', *lines]).encode(errors="surrogateescape"))
    for place, (complaint, cause) in enumerate(zip(load.complaints, lines.values(), strict=True), start=3):
        assert cause in complaint.partition(f": line {place}: ")[2]


@pytest.mark.parametrize(("size", "cause"), [(0, "no requests"), (MAX_BODY + 1, "line 1 is over the limit")])
def test_an_empty_file_and_an_endless_line_are_refused(load, size, cause):
    with pytest.raises(InvalidRequest, match=cause):
        load("x" * size)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_is_named_once_in_either_file(load, out, encoding):
    with pytest.raises(InvalidRequest, match="UTF-16"):
        load(CLEAN.encode(encoding))
    assert not load.complaints
    finish(out, load())
    out.write_bytes(before := out.read_text().encode(encoding))
    with pytest.raises(InvalidRequest, match="UTF-16"):
        finish(out, load())
    assert out.read_bytes() == before


def finish(path, source, *, fail=False, **options):
    """Answers whatever is missing with its own id and body, and tells how many lines that was."""
    with BatchOutput(path, source, retry=False, **options) as output:
        missing = [line for line in source if line.number not in output]
        for line in missing:
            echo = {"response": {"for": line.custom_id, "body": json.loads(line.request.body)}, "error": None}
            output.write(line, outcome(JobTimeout("late")) if fail else echo)
    return len(missing)


def prompts(words):
    return "".join(json.dumps({"prompt": word}) + "\n" for word in words)


def responses(path):
    return {line["custom_id"]: line["response"] for line in map(json.loads, path.read_text().splitlines())}


def assert_answers(path, source):
    asked = {line.custom_id: json.loads(line.request.body) for line in source}
    assert {id: response["body"] for id, response in responses(path).items()} == asked


def test_an_output_cut_at_any_byte_is_completed(load, out):
    source = load()
    finish(out, source)
    whole = out.read_bytes()
    assert len(whole.decode().splitlines()) == 3
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        assert finish(out, source) == 3 - whole[: size + 1].count(b"\n")
        assert out.read_bytes() == whole


def test_an_output_that_an_editor_saved_is_still_known(load, out):
    finish(out, load())
    out.write_text("\ufeff" + out.read_text().replace("\n", "\r\n\r\n").rstrip(), newline="")
    assert finish(out, load()) == 0


@pytest.mark.parametrize(
    ("words", "to_run"), [("abXb", 1), ("Xabcb", 1), ("bbca", 0), ("cb", 0), ("abcbb", 1), ("bXYa", 2)]
)
def test_after_an_edit_only_new_requests_run(load, out, words, to_run):
    finish(out, load(prompts("abcb")))
    edited = load(prompts(words))
    assert finish(out, edited) == to_run
    assert_answers(out, edited)
    assert finish(out, edited) == 0
    original = load(prompts("abcb"))
    assert finish(out, original) == 0  # no answer was lost
    assert_answers(out, original)


def test_equal_requests_keep_their_own_answers(load, out):
    def samples(ids):
        return load("".join(json.dumps({"custom_id": id, "prompt": "same"}) + "\n" for id in ids))

    finish(out, samples("abc"))
    assert finish(out, samples("dcb")) == 0
    assert {id: response["for"] for id, response in responses(out).items()} == {"d": "a", "c": "c", "b": "b"}


@pytest.mark.parametrize("change", [{"content": prompts("XY")}, {"model": "y"}, {"max_tokens": 1}])
def test_the_output_of_another_input_is_left_alone_or_set_aside(load, out, tmp_path, change):
    same = {"content": prompts("abc")}
    finish(out, load(**same))
    out.write_bytes(before := out.read_bytes()[:-9])
    with pytest.raises(InvalidRequest, match="different input"):
        finish(out, other := load(**same | change))
    assert out.read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}

    assert finish(out, other, overwrite=True) == other.count
    assert_answers(out, other)
    assert finish(out, load(**same)) == 1


def test_failures_alone_do_not_stand_in_the_way_of_another_input(load, out):
    finish(out, load(prompts("ab")), fail=True)
    assert finish(out, load(prompts("ab"), model="y")) == 2


@pytest.mark.parametrize("step", [1, 2, 3])
def test_dying_at_any_step_of_an_edit_loses_no_answer(load, out, monkeypatch, step):
    finish(out, load(prompts("abc")))
    finish(out, load(prompts("abX")))
    replace, steps = Path.replace, itertools.count(1)

    def die_or_replace(draft, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        return replace(draft, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", die_or_replace)
        finish(out, load(prompts("abc")))
    everything = load(prompts("Xcba"))
    assert finish(out, everything) == 0
    assert_answers(out, everything)


def test_an_unrelated_file_where_answers_are_set_aside_is_left_alone(load, out, tmp_path):
    finish(out, load(prompts("ab")))
    (notes := tmp_path / "out.jsonl.stale").write_text("my notes\n")
    with pytest.raises(InvalidRequest, match="stale: line 1"):
        finish(out, load(prompts("a")))
    assert (notes.read_text(), len(responses(out))) == ("my notes\n", 2)


def test_max_tokens_has_each_routes_own_name_and_is_part_of_the_request(load, out):
    asked = [("responses", {}), ("responses", {"max_output_tokens": 2}), ("messages", {}), ("embeddings", {})]
    lines = ({"custom_id": n, "url": f"/v1/{route}", "body": body} for n, (route, body) in enumerate(asked))
    text = "\n".join(map(json.dumps, lines))
    bodies = [json.loads(line.request.body) for line in load(text, model=None)]
    assert bodies == [{"max_output_tokens": 9}, {"max_output_tokens": 2}, {"max_tokens": 9}, {}]
    finish(out, load(text))
    assert finish(out, load(text, max_tokens=5)) == 2


OPENAIS = b'{"id":"batch_req_abc123","custom_id":"1","response":{},"error":null}'


@pytest.mark.parametrize(
    "content", [b"my notes", b"my notes\n", CLEAN.encode(), b"\xff\x00", b"[1]", b"{}", OPENAIS]
)
def test_any_other_file_is_left_alone(load, out, content):
    out.write_bytes(content)
    with pytest.raises(InvalidRequest, match="another --output"):
        finish(out, load())
    assert out.read_bytes() == content


def test_taking_failures_out_keeps_the_lock_the_link_and_the_mode(load, out, tmp_path):
    source, link = load(), tmp_path / "link"
    finish(out, source, fail=True)
    out.chmod(0o600)
    link.symlink_to(out)
    with BatchOutput(link, source, retry=True), pytest.raises(InvalidRequest, match="Another"):
        finish(out, source)
    assert (out.read_bytes(), out.stat().st_mode & 0o777, link.is_symlink()) == (b"", 0o600, True)
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "link"}


def test_a_reply_that_is_not_json_is_kept_as_base64(load, out):
    source = load()
    with BatchOutput(out, source, retry=False) as output:
        output.write(
            next(iter(source)), outcome(EngineError("no", status=503, body=b"\xff", content_type="a/b"))
        )
    assert json.loads(out.read_text())["response"]["body"] == {"content_type": "a/b", "base64": "/w=="}
