"""OpenAI request bodies, rendered as vLLM's server renders them. See docs/evidence.md."""
