"""Request logs, streamed. See docs/formats.md."""

from kvaudit.evidence.requests.log import Batch, Parsed, RequestLog
from kvaudit.evidence.requests.tally import Tally, require_matches

__all__ = ["Batch", "Parsed", "RequestLog", "Tally", "require_matches"]
