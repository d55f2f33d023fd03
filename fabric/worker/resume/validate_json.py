"""A program that reads `[text, schema]` as JSON, and exits 0 if the text is JSON that the schema accepts.

It imports nothing of Fabric's, so that it starts quickly.
"""

import json
import sys
from typing import NoReturn

import jsonschema
import referencing


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


if __name__ == "__main__":
    text, schema = json.load(sys.stdin.buffer)
    # With an empty registry, a `$ref` to a URL is an error and is never fetched.
    jsonschema.validate(json.loads(text, parse_constant=_refuse), schema, registry=referencing.Registry())
