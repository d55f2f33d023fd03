"""The Python client: the async implementation, its blocking facade, streams, results and `map`."""
