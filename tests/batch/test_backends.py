"""What holds for the command on either back end."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fabric.testing import read


def write(path, questions):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"q": questions}), path)
    elif path.suffix == ".csv":
        path.write_text(
            "\ufeffQ;n\r\n" + "".join(f"{question};1,5\r\n" for question in questions), newline=""
        )
    else:
        path.write_text("".join(json.dumps({"prompt": f"Ask {question}."}) + "\n" for question in questions))


def results(path):
    """Each request's answer and error, in the input's order."""
    if path.suffix == ".parquet":
        rows = pq.read_table(path).to_pylist()
    elif path.suffix == ".csv":
        rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines(), delimiter=";"))
    else:
        lines = sorted(
            map(json.loads, path.read_text().splitlines()), key=lambda line: int(line["custom_id"])
        )
        return [
            (None, "{code}: {message}".format(**line["error"]))
            if line["error"]
            else (line["response"]["body"]["choices"][0]["message"]["content"], None)
            for line in lines
        ]
    return [(row["answer"] or None, row["error"] or None) for row in rows]


def assert_answered(path, questions):
    for (answer, error), question in zip(results(path), questions, strict=True):
        assert error is None
        assert read(answer).answers(f"Ask {question}.")


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def files(request, rig, backend):
    """The input, the output and the command."""
    source, output = rig.folder / f"in.{request.param}", rig.folder / f"out.{request.param}"
    prompt = () if request.param == "jsonl" else ("--prompt", "Ask {q}.")
    return source, output, ("batch", source, "-o", output, "--max-tokens", 3, *prompt, *backend)


def test_mending_adding_and_moving_rows_runs_only_those(rig, engine, files):
    source, output, run = files
    engine.inject("status", status=400, when="bad", times=None)
    write(source, ["a", "bad 1", "b", "bad 2", "c"])
    first = rig.cli(*run)
    assert first.returncode == 2, first.stderr
    (cause,) = (line for line in first.stderr.splitlines() if "injected fault" in line)
    assert cause.startswith("2 failed, such as ")
    before = results(output)
    assert [bool(error and error.startswith("engine_error: ")) for _, error in before] == [0, 1, 0, 1, 0]

    write(source, questions := ["new", "c", "mended", "a", "b changed"])
    second = rig.cli(*run)
    assert (second.returncode, engine.stats().requests) == (0, 5 + 3), second.stderr
    assert "changed or went: 1, moved to" in second.stderr
    assert ("token limit: 5" in second.stderr) == (output.suffix != ".jsonl")
    assert_answered(output, questions)
    assert (rig.cli(*run).returncode, engine.stats().requests) == (0, 8)


def test_killed_with_jobs_in_flight_it_runs_nothing_twice(rig, engine, files):
    source, output, run = files
    write(source, questions := [f"{'slow' if 20 <= n < 24 else 'quick'} {n}" for n in range(40)])
    engine.inject("hold", when="slow", times=4)
    command = rig.spawn(*run)
    command.until(lambda: engine.stats().held == 4)
    command.kill()
    assert output.exists() == (output.suffix == ".jsonl")
    engine.release()
    assert rig.cli(*run).returncode == 0
    assert_answered(output, questions)
    assert engine.stats().requests == 40


def test_a_file_may_mix_routes_and_models(rig, engine, backend):
    lines = [
        {"custom_id": 7, "url": "/v1/embeddings", "body": {"input": "a"}},
        {"custom_id": "r", "url": "/v1/responses", "body": {"model": "m", "input": "a"}},
        {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "a"}},
        {"custom_id": "é\n", "prompt": "a"},
        {"custom_id": "unknown", "prompt": "a", "model": "other"},
    ]
    (rig.folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    done = rig.cli("batch", "in.jsonl", "-o", "out.jsonl", "--max-tokens", 2, *backend)
    assert done.returncode == 1, done.stderr
    written = {
        line["custom_id"]: line
        for line in map(json.loads, (rig.folder / "out.jsonl").read_text().splitlines())
    }
    assert written.pop("unknown")["error"]["code"] == "unknown_model"
    bodies = {id: line["response"]["body"] for id, line in written.items()}
    assert bodies.pop(7)["data"][0]["embedding"]
    assert bodies.pop("r")["usage"]["output_tokens"] == 2
    assert {id: body["usage"]["completion_tokens"] for id, body in bodies.items()} == {"c": 2, "é\n": 2}


def test_a_csv_may_come_through_a_pipe(rig, backend):
    done = rig.cli(
        "batch", "/dev/stdin", "-o", "out.csv", "--prompt", "Ask {q}.", *backend, input="q;n\na;1\n"
    )
    assert done.returncode == 0, done.stderr
    assert_answered(rig.folder / "out.csv", ["a"])
