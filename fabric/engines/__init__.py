"""The only code that knows LLM servers. Nothing is imported here: the SDK needs just `sse` and `answer`."""
