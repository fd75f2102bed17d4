"""Limits on the size of input. Each is far above real use; docs/safety.md states them."""

MAX_LINE_BYTES = 256 << 20
"""It also limits an item of a JSON array, and a run of blank lines."""
MAX_TOKENS = 1 << 24
"""In one request, with its output."""
MAX_BLOCK_SIZE = 1 << 20
MAX_DEPTH = 256
"""Arrays and objects inside one another."""
MAX_MESSAGE_BYTES = 256 << 20
"""A msgpack batch or a JSON event."""
MAX_EVENTS = 1 << 20
"""In one batch."""
MAX_DOCUMENT_BYTES = 64 << 20
"""A file that is read whole."""
MAX_HEADER_BYTES = 1 << 20
"""The header of a safetensors file."""
MAX_NAME_BYTES = 64 << 10
"""In a listing that is a JSON array."""

MAX_RATIO = 20_000
"""zstd packs one line, repeated, up to about 12,000 times, and one byte 32,000 times."""
RATIO_FREE_BYTES = 64 << 20
MAX_WINDOW_BYTES = 2 << 30
"""What `zstd --long=31` asks for."""

PIPE_WAIT_SECONDS = 5.0
"""The wait for a writer to open a named pipe. After that there is no time limit."""


def mebibytes(limit: int) -> str:
    return f"{limit >> 20} MiB"
