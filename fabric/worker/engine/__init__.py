"""Calls one engine over HTTP and reads its replies."""
