"""OpenAI request bodies, rendered as vLLM's server renders them. See docs/text-logs.md."""
