"""A program that reads `[text, schema, cut_short]` as JSON, and exits 0 if the schema accepts the text.

Text that a token limit has cut short passes if more text could have made it valid. The program imports
nothing of Fabric's, so that it starts quickly.
"""

import json
import sys
from collections import defaultdict

import jiter
import referencing
from jsonschema import ValidationError, validators

_NEEDS_MORE = {"required", "dependentRequired", "minProperties", "minItems", "contains", "minContains"}


def _could_be_mended(error: ValidationError, value: object) -> bool:
    """Whether the error is only that an object or array at the very end of `value` lacks something."""
    if error.context:  # anyOf or oneOf, for which one branch is enough
        branches: defaultdict[object, list[bool]] = defaultdict(list)
        for cause in error.context:
            branches[cause.relative_schema_path[0]].append(_could_be_mended(cause, value))
        return any(map(all, branches.values()))
    for step in error.absolute_path:
        assert isinstance(value, dict | list)
        last = next(reversed(value)) if isinstance(value, dict) else len(value) - 1
        if step != last:
            return False
        value = value[last]
    return error.validator in _NEEDS_MORE


if __name__ == "__main__":
    text, schema, cut_short = json.load(sys.stdin.buffer)
    value = jiter.from_json(text.encode(), allow_inf_nan=False, partial_mode=cut_short)
    # With an empty registry, a `$ref` to a URL is an error and is never fetched.
    errors = validators.validator_for(schema)(schema, registry=referencing.Registry()).iter_errors(value)
    sys.exit(not all(cut_short and _could_be_mended(error, value) for error in errors))
