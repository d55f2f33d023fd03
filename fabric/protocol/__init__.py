"""The HTTP APIs that engines speak, as pure functions and parsers. Nothing here does I/O."""
