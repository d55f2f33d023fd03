"""Runs a file of requests in OpenAI's batch format, and resumes after an interruption."""
