"""Scripted answers, because no model this small reasons or calls tools by itself.

A prompt that holds SCRIPT-name makes the model write SCRIPTS[name], from wherever its turn has got to.
Each "@" stands for the server's WORD, red or blue. So a test can tell which server wrote what, and a second
server never repeats the first by chance.
"""

import os
import re

WORD = os.environ.get("WORD", "red")
_NO_REASONING = "<think>\n\n</think>\n\n"


def _count(n):
    return "".join(f" @ {i}" for i in range(n))


def _think(n):
    return f"<think>\nSo{_count(n)}\n</think>\n\n"


def _json(n):
    return f'{{"text": "Go{_count(n)}"}}'


def _call(n):
    return f'<tool_call>\n{{"name": "note", "arguments": {_json(n)}}}\n</tool_call>'


SCRIPTS = {
    "text": f"{_NO_REASONING}Go{_count(40)}",
    "reasoning": f"{_think(40)}Go{_count(3)}",
    "answer": f"{_think(3)}Go{_count(40)}",
    "tool": _think(3) + _call(40),
    "tools": f"{_think(3)}{_call(2)}\n{_call(40)}",
    "json": _think(3) + _json(40),
}


def named_in(prompt):
    """The script that the prompt asks for, or None."""
    match = re.search(r"SCRIPT-(\w+)", prompt)
    return match and SCRIPTS.get(match[1])


def remainder(script, transcript):
    """What is left of the script after the transcript's last turn, or None if that turn has strayed."""
    turn = re.sub(r"\b(red|blue)\b", "@", transcript.rpartition("<|im_start|>assistant\n")[2])
    turn = turn.replace("</think>{", "</think>\n\n{")  # a JSON grammar forbids the blank line
    if not script.startswith(turn):
        turn = turn.removeprefix(_NO_REASONING)  # the template adds it to a continued message
    return script.removeprefix(turn).replace("@", WORD) if script.startswith(turn) else None
