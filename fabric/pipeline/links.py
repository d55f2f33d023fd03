"""Re-exports BLACK_LIST. Import it from `results` instead."""

from fabric.pipeline.results import BLACK_LIST

__all__ = ["BLACK_LIST"]
