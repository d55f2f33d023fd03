from urllib.request import urlopen

import pytest

from fabric.worker.settings import WorkerSettings, read_config
from tests.support.ports import free_port

CONFIG = """\
capacity = 2
capability = ["région=eu"]
[[worker]]
name = "模型"
engine = "http://127.0.0.1:1"
model = "chat=m"
[[worker]]
engine = "http://127.0.0.1:2"
health-path = "/up"
role = "decode"
capacity = 3
"""
ENGINE = 'engine = "http://127.0.0.1:1"\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "workers.toml"


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CONFIG, id="clean"),
        pytest.param("\ufeff" + CONFIG, id="BOM"),
        pytest.param(CONFIG.replace("\n", "\r\n"), id="CRLF"),
        pytest.param("\n" + CONFIG.replace("\n", " \n\n\t"), id="blank lines"),
        pytest.param(CONFIG.rstrip(), id="no final newline"),
        pytest.param("# café\u2028 ☕\n" + CONFIG, id="comment"),
        pytest.param(CONFIG.replace("health-path", "Health_Path").replace("decode", "Decode"), id="case"),
    ],
)
def test_however_it_is_saved_it_reads_the_same(path, text):
    path.write_bytes(text.encode())
    eu = ("région=eu",)
    assert read_config(path, {}) == [
        WorkerSettings(
            engine="http://127.0.0.1:1", name="模型", model=("chat=m",), capacity=2, capability=eu
        ),
        WorkerSettings(
            engine="http://127.0.0.1:2", health_path="/up", role="decode", capacity=3, capability=eu
        ),
    ]


def test_a_table_beats_a_flag_which_beats_the_top_level(path):
    path.write_text(f"max-failures = 1\n[[worker]]\n{ENGINE}[[worker]]\n{ENGINE}max-failures = 3")
    assert [worker.max_failures for worker in read_config(path, {"max_failures": 2})] == [2, 3]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (CONFIG + "capasity = 1", "worker 2: Unknown setting 'capasity'. Did you mean capacity?"),
        (CONFIG + "models = []", "Did you mean model?"),
        (CONFIG + "zzz = 1", "Unknown setting 'zzz'"),
        (CONFIG + "metrics-port = 1", "Give --metrics-port on the command line"),
        (CONFIG.replace("[worker]", "[workers]"), "Did you mean [[worker]]?"),
        (CONFIG + 'max-failures = "3"', "worker 2: Bad max-failures: Expected `int`, got `str`"),
        (CONFIG + "route = [1]", "Bad route[0]"),
        (CONFIG + "grace = -1", "Bad grace"),
        (CONFIG + 'health_path = "/"', "twice"),
        (CONFIG + 'header = "hunter2"', "worker 2: Write a header"),
        (CONFIG + "header = 'K: hunter2\n", "not valid TOML"),
        (CONFIG + "grace = ", "end of document"),
        (CONFIG + "grace = soon\n", "line 12"),
        (CONFIG + "[[worker]]", "worker 3: Say where the engine is"),
        (CONFIG + '[[worker]]\nengine = "u:hunter2@gpu"', "worker 3: The engine's URL"),
        ("", "needs a [[worker]] table"),
        ("worker = 1", "needs a [[worker]] table"),
        (CONFIG.encode("utf-16"), "not UTF-8"),
        (None, "Cannot read"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_mistake_is_named(run, path, content, says):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    line = run("worker", "--config", path).mistake
    assert says in line and "hunter2" not in line


def test_one_process_runs_several_engines_and_drains_them_all(rig, client, path):
    chat, other = rig.engine(api_key="one two"), rig.engine(models=["n"], api_key="one two")
    tables = (
        f'[[worker]]\nengine = "{chat.url}"\nname = "模型"\n[[worker]]\nengine = "{other.url}"\ncapacity = 3'
    )
    path.write_bytes(tables.replace("\n", "\r\n").encode("utf-8-sig"))
    variables = {
        "FABRIC_CAPABILITY": "gpu eu",
        "FABRIC_HEADER": "Authorization: Bearer one two\nX-Team: a b\n",
    }
    process = rig.spawn("worker", "--config", path, env=variables | {"FABRIC_CAPACITY": "5"})
    process.until(lambda: len(client.workers()) == 2)

    assert {w.models: w.capacity for w in client.workers()} == {("m",): 5, ("n",): 3}
    assert client.generate("hi", model="m", requires=["gpu", "eu"]).worker == "模型"
    client.generate("hi", model="n")
    assert {name.lower(): value for name, value in other.requests()[-1].headers.items()}["x-team"] == "a b"
    process.terminate()
    assert process.wait() == 0 and not client.workers()
    assert "one two" not in process.log


def test_workers_that_share_a_name_share_its_metrics(rig, client, path):
    path.write_text("".join(f'[[worker]]\nengine = "{rig.engine().url}"\ncapacity = {n}\n' for n in (2, 3)))
    port = free_port()
    process = rig.spawn("worker", "--config", path, "--name", "box", "--metrics-port", port)
    process.until(lambda: process.log.count("joined") == 2)
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        lines = [line for line in reply if line.startswith(b"fabric_worker_capacity")]
    assert lines == [b'fabric_worker_capacity{worker="box"} 5.0\n']
