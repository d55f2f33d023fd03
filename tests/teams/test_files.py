"""The configuration as a file, and backups of keys and usage."""

import stat

import pytest

from tests.support import until
from tests.teams.users import ask_json, chat, client, refusal, run, serve, status_of

FILE = """
[models.chat]
to = { m = 90, "Org/Big.v2" = 10 }
fallback = ["m"]
overflow_after = 2

[tenants."équipe 1"]
weight = 3
tokens_per_day = 1_000_000

[prices.m]
input = 0.1
output = 0.4
"""


@pytest.fixture
def file(rig, tmp_path):
    rig.worker(rig.engine(models=["m", "Org/Big.v2"]))
    (path := tmp_path / "fleet.toml").write_text(FILE)
    return path


def test_a_file_is_previewed_applied_and_exported(rig, file):
    preview = run(rig, "apply", file, "--dry-run")
    assert [line.split()[:2] for line in preview.splitlines()] == [
        ["create", kind] for kind in ("model", "tenant", "price")
    ]
    assert (run(rig, "export"), ask_json(rig, "audit")) == ("", [])
    assert run(rig, "apply", file) == preview
    secret, exported = run(rig, "keys", "create", "ann"), run(rig, "export")
    assert secret not in exported and "ann" not in exported

    loosely = (
        FILE.replace("tokens_per_day", "Tokens-Per-Day")
        .replace("[prices", "\n\n[PRICES")
        .replace("\n", "\r\n")
    )
    for text in (exported, "\ufeff" + loosely):
        file.write_bytes(text.encode())
        assert run(rig, "apply", file, "--prune") == "No changes."

    file.write_text('[tenants."équipe 1"]\nweight = 2')
    assert (
        run(rig, "apply", file) == "update tenant équipe 1  tokens-per-day: 1000000 -> none; weight: 3 -> 2"
    )
    assert "chat" in run(rig, "export")
    assert run(rig, "apply", file, "--prune").count("remove") == 2
    assert "chat" not in run(rig, "export")
    file.write_text("")
    assert "is empty" in refusal(rig, "apply", file, "--prune")


def test_a_bad_file_names_its_fault_and_changes_nothing(rig, file):
    for text, cause in {
        FILE + "[tenants.b]\nmax_jobs = -1": "tenant 'b'",
        FILE + "[tenants.b]\ntokens_a_day = 1": "tokens_per_day",
        FILE + "[tenants.b]\nmax_jobs = 1\nmax-jobs = 2": "two ways",
        FILE + "[models.a]\nto = { b = 1 }\n[models.b]\nto = { a = 1 }": "circle",
        FILE + "[models.a]\nto = { nothing = 1 }": "nothing",
        FILE + "[models.a]\nfallback = ['m']": "`to`",
        FILE + "[keys.ann]": "only [models.NAME]",
        FILE + "[tenants]\nb = 1": "table of its own",
        FILE + "[prices.llama-3.1-8b]\ninput = 1": "Quote",
        FILE + "[models.a]\nto = { llama-3.1-8b = 1 }": "Quote",
        FILE + "[tenants": "not valid TOML",
    }.items():
        file.write_text(text)
        assert cause in refusal(rig, "apply", file), text
    file.write_text(FILE, encoding="utf-16")
    assert "UTF-8" in refusal(rig, "apply", file)
    assert "Cannot read" in refusal(rig, "apply", file.with_name("absent.toml"))
    assert run(rig, "export") == ""


@pytest.mark.standalone
def test_keys_usage_and_spent_budgets_come_back_from_a_backup(rig, tmp_path):
    serve(rig, "m"), (far := serve(rig, "far", "--shard", 2))
    keys = run(rig, "keys", "create", "ann"), run(rig, "keys", "create", "bob")
    run(rig, "tenants", "set", "bob", "--tokens-per-month", 1)
    run(rig, "models", "set", "chat", "--to", "far")
    exported = run(rig, "export")
    gateway, backup = rig.gateway(), tmp_path / "backup.jsonl"
    ann, bob = (client(rig, gateway, key) for key in keys)
    chat(ann), chat(ann, "far"), chat(bob)
    far.worker.kill()
    report = "usage", "--by", "key", "--by", "model", "--by", "day"
    before = ask_json(rig, *report)
    backup.write_text(exported)
    assert "no backup" in refusal(rig, "backup", backup)
    backup.write_text("")
    for _ in range(2):
        run(rig, "backup", backup)
    text = backup.read_text()
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600 and not any(key in text for key in keys)

    rig.redis.client.flushall()
    until(lambda: status_of(ann, "nothing") == 401)
    for damaged, cause in ((text[:-16], "not a whole backup"), (text.replace('"digest"', '"d"'), "line 2")):
        backup.write_text(damaged)
        assert cause in refusal(rig, "restore", backup)
    assert ask_json(rig, "keys", "list") == ask_json(rig, "usage") == []

    backup.write_bytes(("\ufeff" + text.replace("\n", "\r\n\r\n")).encode())
    assert sorted(run(rig, "restore", backup).split()) == ["ann", "bob"]
    assert (ask_json(rig, *report), run(rig, "export")) == (before, exported)
    until(lambda: rig.fleet().workers)
    fresh = rig.gateway()
    assert [status_of(client(rig, fresh, key)) for key in keys] == [200, 429]
    later = ask_json(rig, *report)
    assert (run(rig, "restore", backup), ask_json(rig, *report)) == ("", later)
