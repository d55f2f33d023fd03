"""The two files, with no fabric behind them."""

import json

import pytest

from fabric.batch.output import BatchOutput
from fabric.batch.source import BatchInput
from fabric.core.session import MAX_BODY
from fabric.errors import EngineError, InvalidRequest, JobTimeout

CHAT = {"model": "m", "messages": [{"role": "user", "content": "漢字 é\u2028😀"}], "novel": [1]}
OPENAI = {"custom_id": "é-1", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}
CLEAN = json.dumps(OPENAI, ensure_ascii=False) + '\n{"prompt": "b"}\n{"prompt": "c", "max_tokens": 2}\n'


@pytest.fixture
def load(tmp_path):
    sources = []

    def load(content=CLEAN, model="x", max_tokens=9):
        path = tmp_path / "in.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        sources.append(BatchInput(path, model=model, max_tokens=max_tokens, complain=load.complaints.append))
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
        '{"prompt": "\\ud83d"}': "JSON",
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


def finish(path, source):
    """Writes whatever is missing, and tells how many lines that was."""
    with BatchOutput(path, source, retry=False) as output:
        missing = [line for line in source if line not in output]
        for line in missing:
            output.write(line, JobTimeout("é\u2028"))
    return len(missing)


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
    "change",
    [{"content": CLEAN.replace('"c"', '"C"')}, {"content": CLEAN + '{"prompt": "d"}'}, {"model": "y"}],
)
def test_the_output_of_another_input_is_left_alone(load, out, change):
    finish(out, load())
    out.write_bytes(before := out.read_bytes()[:-9])
    with pytest.raises(InvalidRequest, match="different input"):
        finish(out, load(**change))
    assert out.read_bytes() == before


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", CLEAN.encode(), b"\xff\x00", b"[1]", b"{}"])
def test_any_other_file_is_left_alone(load, out, content):
    out.write_bytes(content)
    with pytest.raises(InvalidRequest, match="another --output"):
        finish(out, load())
    assert out.read_bytes() == content


def test_taking_failures_out_keeps_the_lock_the_link_and_the_mode(load, out, tmp_path):
    source, link = load(), tmp_path / "link"
    finish(out, source)
    out.chmod(0o600)
    link.symlink_to(out)
    with BatchOutput(link, source, retry=True), pytest.raises(InvalidRequest, match="Another"):
        finish(out, source)
    assert (out.read_bytes(), out.stat().st_mode & 0o777, link.is_symlink()) == (b"", 0o600, True)
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "link"}


def test_a_reply_that_is_not_json_is_kept_as_base64(load, out):
    source = load()
    with BatchOutput(out, source, retry=False) as output:
        output.write(next(iter(source)), EngineError("no", status=503, body=b"\xff", content_type="a/b"))
    assert json.loads(out.read_text())["response"]["body"] == {"content_type": "a/b", "base64": "/w=="}
