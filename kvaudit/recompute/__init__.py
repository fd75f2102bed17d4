"""Pages against a real model. It needs the `model` extra, and knows no store."""
