"""A user's pipeline, which the gateway serves so that it has pipeline metrics."""

from fabric.pipeline import Model, Pipeline

chain = Pipeline().add("llm", Model("m"))
