"""Keeps other people's text from acting on a terminal or a spreadsheet, or forging a log line."""


def printable(text: str) -> str:
    """The text on one line, with every control character written as its escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe goes before it."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
