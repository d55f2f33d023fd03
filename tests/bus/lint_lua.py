"""Runs luacheck on the scripts: `python -m tests.bus.lint_lua`.

Each file is checked alone, which finds names that it uses but does not import, and imports that it does
not use. Then each script is linked, which checks its imports and its use of the schema, and checked again.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fabric.bus import linker
from fabric.bus.scripts import Script

LUA = Path(linker.__file__).parent / "lua"
REDIS = ("redis", "cjson", "cmsgpack", "struct", "KEYS", "ARGV")


def luacheck(folder, *options):
    command = ["luacheck", folder, "--std", "lua51", "--quiet", "--codes", "--no-color", *options]
    return subprocess.run(command, check=False).returncode


def main():
    if not shutil.which("luacheck"):
        return "luacheck is not installed. On Debian and Ubuntu its package is lua-check."
    sources = luacheck(LUA, "--max-line-length", "120", "--read-globals", "import", *REDIS)
    with tempfile.TemporaryDirectory() as folder:
        for path in LUA.glob("*.lua"):
            Path(folder, path.name).write_text(Script(path.stem).text)
        # Globals (1xx), and a script's name that would hide a module's (411).
        linked = luacheck(folder, "--only", "1..", "411", "--read-globals", *REDIS)
    return sources or linked


if __name__ == "__main__":
    sys.exit(main())
