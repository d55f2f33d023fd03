"""Runs a file of requests in OpenAI's batch format, and goes on from wherever it was stopped."""
