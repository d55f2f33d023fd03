"""Graphs of steps: model calls, services, URLs and Python functions."""

from fabric.pipeline.errors import StepFailed
from fabric.pipeline.pipeline import Pipeline
from fabric.pipeline.results import Outputs, Part
from fabric.pipeline.steps import Model, Service, Url

__all__ = ["Model", "Outputs", "Part", "Pipeline", "Service", "StepFailed", "Url"]
