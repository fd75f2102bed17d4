"""A scheme as seen where only the last 8 bytes of each key are shown, as in vLLM's events."""

from __future__ import annotations

from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme

SHORT = 8
_TRAITS = ("name", "engine", "options", "fields", "release", "warning", "reach", "unstable")


class Shortened(Scheme):
    key_size = SHORT
    resumable = False

    def __init__(self, whole: Scheme) -> None:
        self.whole = whole
        for trait in _TRAITS:
            setattr(self, trait, getattr(whole, trait))

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        return [key[-SHORT:] for key in self.whole.keys(request, block_size, parent)]


def shortened(scheme: Scheme) -> Scheme:
    return scheme if scheme.key_size == SHORT else Shortened(scheme)


def in_full(scheme: Scheme) -> Scheme:
    return scheme.whole if isinstance(scheme, Shortened) else scheme
