"""The embedded default: finds or fetches, starts and stops Valkey and Ollama with a small model."""
