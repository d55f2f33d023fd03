"""A worker puts one engine on the fabric. Each of its background roles has a file."""

from fabric.worker.settings import WorkerSettings
from fabric.worker.worker import Worker

__all__ = ["Worker", "WorkerSettings"]
