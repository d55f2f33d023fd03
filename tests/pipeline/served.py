"""The pipelines that test_gateway.py serves."""

import asyncio

import fabric
from fabric.pipeline import Model


def guard(inputs):
    if inputs["text"] == "crash":
        raise RuntimeError("the password is s3cret")
    if inputs["text"] == "":
        raise fabric.InvalidRequest("Say something")
    return {"text": "I won't.", "downstream_black_list": [".*"]} if "bomb" in inputs["text"] else inputs


def counting(letter):
    async def count(_):
        for number in range(3):
            yield {"text": f"{letter}{number}"}
            await asyncio.sleep(0)

    return count


guarded = fabric.Pipeline().add("guard", guard).add("llm", Model("m", priority=99)).flow_to("guard", "llm")
forked = fabric.Pipeline().add("a", counting("a")).add("b", counting("b"))
wordless = fabric.Pipeline().add("count", lambda inputs: {"letters": len(inputs["text"]), "raw": b"\xff"})
