"""Reads request logs as a stream. See docs/evidence.md."""

from kvaudit.evidence.requests.log import Batch, Parsed, RequestLog
from kvaudit.evidence.requests.tally import Tally, model_doubts, model_notes, require_matches
from kvaudit.evidence.requests.text.key_order import KeyOrder, Reordering
from kvaudit.evidence.requests.text.renderer import Tokenizer

__all__ = [
    "Batch",
    "KeyOrder",
    "Parsed",
    "Reordering",
    "RequestLog",
    "Tally",
    "Tokenizer",
    "model_doubts",
    "model_notes",
    "require_matches",
]
