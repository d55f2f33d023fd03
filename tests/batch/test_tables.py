"""CSV and Parquet in and out, with no fabric behind them: each answer is the text of its request."""

import asyncio
import csv
import datetime
import decimal
import io
import json
from codecs import BOM_UTF8
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fabric.batch import parquet_table
from fabric.batch.run import Arguments, CommandRun
from fabric.errors import InvalidRequest

ROWS = [["id", "Review text", "note"], ["007", 'Good, "very"; good', "=1+1"], ["2", "two\nlines é", ""]]
PROMPT = "Rate {review text}"
ANSWERED = [[*ROWS[0], "answer", "error"], *([*row, f"Rate {row[1]}", ""] for row in ROWS[1:])]


class Echo:
    def __init__(self):
        self.bodies, self.notes = [], []
        self.meanwhile = lambda: None

    async def check(self, source, path):
        pass

    async def answer(self, source, output):
        self.meanwhile()
        for line in source:
            if line.number not in output:
                self.bodies.append(body := json.loads(line.request.body))
                message = {"content": "|".join(message["content"] for message in body["messages"])}
                reply = {"body": {"choices": [{"message": message}]}}
                output.write(line, {"response": reply, "error": None})


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
def batch(tmp_path, echo):
    def batch(content, name="in.csv", to="out.csv", prompt=PROMPT, **flags):
        if isinstance(content, pa.Table):
            pq.write_table(content, tmp_path / name, row_group_size=700)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = Arguments(input=tmp_path / name, output=tmp_path / to, prompt=prompt, **flags)
        with closing(CommandRun(arguments, echo.notes.append)) as run:
            run.finish(asyncio.run(run.answer(echo)))
        return tmp_path / to

    return batch


def text(rows=ROWS, **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


def cells(path, **dialect):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **dialect))


@pytest.mark.parametrize(
    ("opening", "dialect"),
    [
        ("", {}),
        ("", {"delimiter": "\t"}),
        ("", {"delimiter": "|"}),
        ("\ufeff", {"lineterminator": "\r\n"}),
        ("\ufeff", {"lineterminator": "\r\n", "delimiter": ";"}),
        ("sep=;\n", {"delimiter": ";"}),
        ("\ufeffsep=^\r\n", {"lineterminator": "\r\n", "delimiter": "^"}),
    ],
)
def test_the_output_is_in_the_dialect_of_the_input(batch, opening, dialect):
    assert batch(opening + text(**dialect)).read_bytes().decode() == opening + text(ANSWERED, **dialect)


@pytest.mark.parametrize(
    "content",
    [
        text([[], ["", "", ""], ROWS[0], ROWS[1], [" ", "", ""], [], ROWS[2], ["", "", ""]]),
        text([ROWS[0], [*ROWS[1], "", ""], ROWS[2][:2]]),
        text(quoting=csv.QUOTE_ALL).rstrip(),
        text(lineterminator="\r", quoting=csv.QUOTE_ALL),
    ],
)
def test_empty_rows_and_other_spellings_change_nothing(batch, content):
    assert cells(batch(content)) == ANSWERED


def test_a_tsv_can_become_a_csv_and_back(batch):
    assert batch(text(delimiter="\t"), "in.tsv", "out.csv").read_text() == text(ANSWERED)
    assert batch(text(), "in.csv", "out.tsv").read_text() == text(ANSWERED, delimiter="\t")


def test_a_header_is_found_in_any_case_and_spacing_and_is_kept(batch):
    assert cells(batch(" REVIEW\xa0 Text ,b\nx,y\n")) == [
        [" REVIEW\xa0 Text ", "b", "answer", "error"],
        ["x", "y", "Rate x", ""],
    ]


@pytest.mark.parametrize(
    ("content", "prompt", "asked"),
    [
        ("price, net, in EUR;text\n1,5;a, b\n", "{text}", "a, b"),
        ("text\nOne, two\n", "{text}", "One, two"),  # one column, where Excel's delimiter is the semicolon
        ("text\nOne; two\n", "{text}", "One; two"),
        ("a.b,0,c:d\nx,{0},z\n", '{{"k": "{a.b}{0}{c:d}"}}', '{"k": "x{0}z"}'),
        ("Text,text\nupper,lower\n", "{text}", "lower"),
        ('text\r\n"a\r\nb"\r\n', "{text}", "a\nb"),
        ("Prompt\nhello\n", None, "hello"),
        ("text\n" + "x" * 200_000, "{text}", "x" * 200_000),
    ],
    ids=range(8),
)
def test_what_a_row_asks(batch, echo, content, prompt, asked):
    batch(content, prompt=prompt)
    assert echo.bodies == [{"messages": [{"role": "user", "content": asked}]}]


def test_the_system_message_and_other_fields(batch, echo):
    out = batch(text(), system="You are {ID}", extra_body='{"temperature": 0}', model="m", max_tokens=5)
    assert cells(out)[2][3] == "You are 2|Rate two\nlines é"
    assert echo.bodies[0] | {"messages": None} == {
        "messages": None,
        "temperature": 0,
        "model": "m",
        "max_tokens": 5,
    }


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (text().encode("cp1252"), {}, "line 3 is not UTF-8"),
        (text().encode("utf-16"), {}, "UTF-16"),
        ("", {}, "is empty"),
        (text(ROWS[:1]), {}, "no requests"),
        ("Reviews of May\n" + text(), {}, "It has 'Reviews of May'. The names must be in the first row"),
        (text() + "3,a, b,c\n", {}, "line 5 has 4 cells and the header 3"),
        ("sep=,\n" + text() + '3,"open,\n4,x,\n', {}, "line 6 has a quote"),
        ("review text,review text\na,b\n", {}, "2 columns are named"),
        (text(), {"prompt": None}, "such as --prompt"),
        (text(), {"prompt": "Rate {{review text}}"}, "names no column"),
        (text(), {"prompt": "Rate {review text"}, "lone {"),
        (text(), {"prompt": '{id} as {"stars": 1}'}, "Write {{ and }}"),
        (text(), {"system": "{who}"}, "no column is named 'who'"),
        (text(), {"extra_body": "temperature=0"}, "JSON object"),
        (text(), {"extra_body": '{"messages": []}'}, "cannot set messages"),
        (text(), {"name": "in.xlsx"}, "CSV UTF-8"),
        (text(), {"to": "out.xlsx"}, "CSV UTF-8"),
        (text(), {"name": "in.parquet"}, "cannot be read as Parquet"),
        (pa.table({"review text": ["a"], "png": [b"\x89"]}), {"name": "in.parquet"}, "column 'png'"),
        ('{"prompt": "a"}', {"name": "in.jsonl"}, "are for CSV and Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_is_named_before_anything_runs(batch, echo, tmp_path, content, flags, cause):
    with pytest.raises(InvalidRequest) as caught:
        batch(content, **flags)
    assert cause in str(caught.value)
    assert (echo.bodies, len(list(tmp_path.iterdir()))) == ([], 1)


def test_an_answer_stays_text_and_the_inputs_cells_stay_as_they_are(batch):
    risky = ["=1+1", "+1", "-1", "@a", "\t=1", "\r=1"]
    out = batch(text([["q"], *([cell] for cell in risky)], quoting=csv.QUOTE_ALL), prompt="{q}")
    assert cells(out)[1:] == [[cell, f"'{cell}", ""] for cell in risky]


def test_excel_is_told_of_utf_8_when_only_the_answers_need_it(batch):
    assert not batch("q\r\na\r\n", prompt="e {q}").read_bytes().startswith(BOM_UTF8)
    assert batch("q\r\na\r\n", to="é.csv", prompt="é {q}").read_bytes().startswith(BOM_UTF8)


def test_new_columns_take_no_name_of_the_inputs(batch):
    out = batch("q,Answer,error_2,,\na,b,c,,\n", to="out.parquet", prompt="{q}")
    assert pq.read_table(out).to_pylist() == [
        {"q": "a", "Answer": "b", "error_2": "c", "": "", "_": "", "answer_3": "a", "error_3": None}
    ]


def test_a_row_with_nothing_to_ask_keeps_its_place(batch, echo):
    out = batch("id,q\n1,\n2,a\n3, \n4,b\n5,\n", prompt="{q}")
    assert [row[2] for row in cells(out)[1:]] == ["", "a", "", "b", ""]
    assert (len(echo.bodies), "3 of them" in echo.notes[0]) == (2, True)


def test_parquet_keeps_its_types_and_its_order(batch, monkeypatch):
    monkeypatch.setattr(parquet_table, "ROW_GROUP_BYTES", 50_000)
    numbers = range(2000)
    table = pa.table(
        {
            "n": pa.array([n if n % 7 else None for n in numbers], pa.int16()),
            "at": pa.array(numbers, pa.timestamp("ns", "Europe/Paris")),
            "day": [datetime.date(2024, 2, 1)] * 2000,
            "price": [decimal.Decimal("-1.50")] * 2000,
            "tags": [["é", str(n)] for n in numbers],
            "who": [{"name": "a", "age": n} for n in numbers],
            "png": [b"\x89"] * 2000,
        }
    )
    out = batch(table, "in.parquet", "out.parquet", prompt="={n} {day} {price} {tags}")
    written = pq.read_table(out)
    assert written.drop_columns(["answer", "error"]).equals(table)
    assert written["answer"].to_pylist() == [
        f'={n if n % 7 else ""} 2024-02-01 -1.50 ["é", "{n}"]' for n in numbers
    ]
    assert (written["error"].null_count, pq.ParquetFile(out).num_row_groups > 1) == (2000, True)


def test_a_dataframe_comes_back_with_its_index_and_dtypes(batch):
    size = pd.Categorical(["big", "small"], ["small", "unused", "big"], ordered=True)
    frame = pd.DataFrame({"size": size, "n": pd.array([1, None], "Int8")}, pd.Index(["x", "y"], name="key"))
    written = pd.read_parquet(batch(frame.to_parquet(), "in.parquet", "out.parquet", prompt="{key} {size}"))
    pd.testing.assert_frame_equal(written[["size", "n"]], frame)
    assert list(written["answer"]) == ["x big", "y small"]


def test_parquets_strings_stay_text_in_a_csv(batch):
    out = batch(pa.table({"q": ["a"], "s": ["=1"], "n": [-1]}), "in.parquet", "out.tsv", prompt="{q}")
    assert out.read_text() == "q\ts\tn\tanswer\terror\na\t'=1\t-1\ta\t\n"


def test_rows_that_move_or_change_in_other_columns_keep_their_answers(batch, echo):
    batch("id,q\n1,a\n2,b\n", prompt="{q}")
    out = batch("q;id;more\nc;3;\nb;2;new\na;1;\n", prompt="{q}")
    assert [row[3] for row in cells(out, delimiter=";")[1:]] == ["c", "b", "a"]
    assert len(echo.bodies) == 3


def test_the_answers_go_beside_the_rows_as_they_were_read(batch, echo, tmp_path):
    echo.meanwhile = lambda: (tmp_path / "in.csv").write_text(text([ROWS[0], ROWS[2]]))
    assert cells(batch(text())) == ANSWERED


@pytest.mark.parametrize("slip", ["unrelated", "edited", "edited meanwhile", "no answers", "new prompt"])
def test_a_table_is_replaced_only_if_nothing_is_lost(batch, echo, tmp_path, slip):
    out, flags = tmp_path / "out.csv", {"prompt": "Other {id}"} if slip == "new prompt" else {}
    before = "mine\n"
    if slip != "unrelated":
        batch(text())
    if slip == "no answers":
        (tmp_path / "out.csv.jsonl").unlink()
    if slip == "edited meanwhile":
        echo.meanwhile = lambda: out.write_text(before)
    elif slip in ("unrelated", "edited"):
        out.write_text(before)
    else:
        before = out.read_text()
    with pytest.raises(InvalidRequest, match="--overwrite"):
        batch(text(), **flags)
    assert (out.read_text(), list(tmp_path.glob("*.draft"))) == (before, [])
    echo.meanwhile = lambda: None
    assert len(cells(batch(text(), overwrite=True, **flags))) == 3
    assert len(cells(batch(text(), **flags))) == 3


def test_json_lines_run_under_a_tables_name_as_they_do_in_release_0_1_0(batch, echo):
    out = batch('\ufeff\n{"prompt": "a"}\n', prompt=None)
    assert json.loads(out.read_text())["custom_id"] == "1" and "will hold JSON lines" in echo.notes[0]
