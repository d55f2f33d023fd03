"""The pipeline that the tests' gateway serves."""

import fabric
from fabric.pipeline import Model


def guard(inputs):
    if "crash" in inputs["text"]:
        raise RuntimeError(inputs["text"])
    return inputs


guarded = fabric.Pipeline().add("guard", guard).add("llm", Model("m")).flow_to("guard", "llm")
