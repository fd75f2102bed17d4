"""vLLM. Keep this file free of imports: code in vLLM's own environment loads it."""
