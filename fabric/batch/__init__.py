"""Runs a file of requests, or a table with a prompt, and resumes after an interruption."""
