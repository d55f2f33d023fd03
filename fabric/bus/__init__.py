"""The only code that knows Redis. Each change of shared state is one script in lua/."""

from fabric.bus.bus import Bus

__all__ = ["Bus"]
