"""Black-box questions to a key function. Nothing here knows a scheme by name."""
