"""The map that a newcomer is given must match the code."""

import ast
import collections
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = [path for pattern in ("*.py", "*.lua") for path in (ROOT / "fabric").rglob(pattern)]


def test_every_file_that_the_architecture_names_exists():
    named = re.findall(r"`([\w/]+\.(?:py|lua))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not any(path.match(name) for path in SOURCE)] == []


def test_each_class_name_means_one_thing():
    modules = (ast.parse(path.read_bytes()) for path in SOURCE if path.suffix == ".py")
    names = [
        node.name.lstrip("_") for module in modules for node in module.body if isinstance(node, ast.ClassDef)
    ]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []
