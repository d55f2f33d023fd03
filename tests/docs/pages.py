"""The project's Markdown pages, taken apart."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]

# What may stand before a program's name: a prompt, variables, and commands that run another.
_PRELUDE = re.compile(r"\$|\w+=.*|sudo|env|exec|time|do|then|python3?|-m")
_SUBSTITUTION = re.compile(r"\$\(([^()]*)\)")


class Block(NamedTuple):
    line: int
    """Of its first line of text, from 1."""
    text: str


class Command(NamedTuple):
    """One use of `fabric` in a shell block."""

    place: str
    arguments: list[str]
    plain: bool
    """Whether it needs nothing of the shell: no variable, and no input from a file or a pipe."""

    def __str__(self):
        return self.place


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text(encoding="utf-8")
        self._tokens = MarkdownIt().enable("table").parse(self.text)
        self._inlines = [child for token in self._tokens for child in token.children or ()]

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    def blocks(self, *languages):
        fences = (token for token in self._tokens if token.type == "fence")
        return [Block(fence.map[0] + 2, fence.content) for fence in fences if fence.info in languages]

    def program(self):
        """Its Python blocks as one script, in which each line has the number that it has on the page."""
        script = ""
        for block in self.blocks("python", "py"):
            script += "\n" * (block.line - 1 - script.count("\n")) + block.text
        return script

    def commands(self):
        for block in self.blocks("sh", "bash", "shell", "console"):
            for match in re.finditer(r"(?:\\\n|.)+", block.text):
                place = f"{self}:{block.line + block.text.count(chr(10), 0, match.start())}"
                line = match[0].replace("\\\n", " ")
                for part in (*_SUBSTITUTION.findall(line), _SUBSTITUTION.sub("$_", line)):
                    yield from (Command(place, *use) for use in uses_of_fabric(part))

    def code_spans(self):
        return [token.content for token in self._inlines if token.type == "code_inline"]

    def links(self):
        targets = (token.attrs.get("href") or token.attrs.get("src") for token in self._inlines)
        return [target for target in targets if target]

    def anchors(self):
        """As GitHub makes them from headings."""
        opened = (n for n, token in enumerate(self._tokens) if token.type == "heading_open")
        return {re.sub(r"[^\w -]", "", self._tokens[n + 1].content.lower()).replace(" ", "-") for n in opened}


def uses_of_fabric(line):
    """The arguments of each `fabric` in one line of shell, and whether it is plain."""
    if not re.search(r"\bfabric ", line):
        return
    line = re.sub(r"docker compose exec \S+|(?<= )2(?=>)", "", line)
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words, piped = [], False
    for word in [*lexer, ";"]:
        if not re.fullmatch(r"[;|&()]+", word):
            words.append(word)
            continue
        plain = not piped and not any(w.startswith("<") or re.search(r"\$.|^[A-Z_]+=", w) for w in words)
        while words and _PRELUDE.fullmatch(words[0]):
            del words[0]
        if words and Path(words[0]).name == "fabric":
            end = next((n for n, w in enumerate(words) if w.startswith(("<", ">"))), None)
            yield words[1:end], plain
        words, piped = [], word == "|"


MANUAL = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
PAGES = MANUAL + [
    Page(path)
    for folder in ("benchmarks", "deploy", "examples")
    for path in sorted(ROOT.glob(f"{folder}/*.md"))
]
