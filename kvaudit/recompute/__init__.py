"""Compares pages with a real model's KV. It needs the `model` extra, and knows no store."""
