"""The commands, flags, variables and configuration files that the pages show are the real ones."""

import re
import tomllib

import pytest
import typer
from typer.core import TyperGroup

from fabric import cli
from fabric.worker.settings import read_config
from tests.docs.pages import PAGES, ROOT, uses_of_fabric

COMMANDS = [command for page in PAGES for command in page.commands()]
# These end by themselves, and need no file, job or worker of the reader's.
SELF_CONTAINED = re.compile(r"status|generate|configure|jobs list|keys (create|list)")


def parse(arguments):
    """Does all that `fabric` does before it runs a command. Returns that command's parameters."""
    command, context = cli.program(arguments), None
    while True:
        context = command.make_context(command.name, list(arguments), context)
        if not isinstance(command, TyperGroup):
            return context.params
        named = next(n for n, word in enumerate(arguments) if word in command.commands or word[0] != "-")
        _, command, arguments = command.resolve_command(context, arguments[named:])


def family_of(command):
    yield command
    for child in getattr(command, "commands", {}).values():
        yield from family_of(child)


@pytest.mark.parametrize("command", COMMANDS, ids=str)
def test_a_command_line_parses(command):
    try:
        parse(command.arguments)
    except typer.Exit as shown:
        assert shown.exit_code == 0
        assert "--help" in command.arguments


@pytest.mark.parametrize("line", ["fabric nonsense", "fabric jobs lst", "X=1 fabric worker --capacity many"])
def test_a_wrong_command_line_would_not(line):
    [(arguments, _)] = uses_of_fabric(f"true && {line} 2> log | cat  # fabric status")
    with pytest.raises(typer.TyperException):
        parse(arguments)


def runnable(page):
    return [
        command
        for command in page.commands()
        if command.plain
        and SELF_CONTAINED.match(" ".join(command.arguments))
        and not any("://" in word for word in command.arguments)
    ]


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=str)
def test_self_contained_commands_run(rig, page):
    commands = runnable(page)
    asked = (
        parse(command.arguments).get("model") for command in commands if command.arguments[0] == "generate"
    )
    rig.worker(rig.engine(models=sorted(set(filter(None, asked))) or ["m"]))
    for command in commands:
        done = rig.cli(*command.arguments)
        assert done.returncode == 0, f"{command}: {done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_commands_in_the_text_exist_with_their_flags(page):
    for span in page.code_spans():
        if match := re.match(r"fabric ([a-z]+)", span):
            command = cli.program().commands.get(match[1])
            assert command, span
            flags = {f for c in family_of(command) for p in c.params for f in (*p.opts, *p.secondary_opts)}
            unquoted = re.sub(r"'.*'", "", span)
            assert set(re.findall(r"--[a-z][a-z-]*", unquoted)) <= flags | {"--help"}, span


def test_variables_are_read_by_something():
    known = {param.envvar for command in family_of(cli.program()) for param in command.params}
    for pattern in (
        "fabric/**/*.py",
        "tests/**/*.py",
        "benchmarks/**/*.py",
        "examples/*/*.py",
        "deploy/**/*",
    ):
        for path in ROOT.glob(pattern):
            if path.is_file() and path.suffix != ".md":
                known.update(re.findall(r"FABRIC_\w+", path.read_text(errors="replace")))
    named = {(str(page), name) for page in PAGES for name in re.findall(r"FABRIC_[A-Z_]*[A-Z]\b", page.text)}
    assert named
    assert not {(page, name) for page, name in named if name not in known}


@pytest.mark.parametrize(
    "text",
    [pytest.param(b.text, id=f"{page}:{b.line}") for page in PAGES for b in page.blocks("toml")],
)
def test_a_toml_block_loads(text, tmp_path):
    if "worker" in tomllib.loads(text):
        (tmp_path / "fabric.toml").write_text(text)
        assert read_config(tmp_path / "fabric.toml", {})
