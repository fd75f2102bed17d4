"""Request logs, streamed. See docs/formats.md."""

from kvaudit.evidence.requests.log import Batch, Parsed, RequestLog
from kvaudit.evidence.requests.tally import Tally, require_matches
from kvaudit.evidence.requests.text.order import Reordering
from kvaudit.evidence.requests.text.rereading import KeyOrder
from kvaudit.evidence.requests.text.tally import model_doubts, model_notes
from kvaudit.evidence.requests.text.tokenizer import Tokenizer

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
