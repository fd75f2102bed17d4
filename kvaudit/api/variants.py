"""Chooses the default `--to` where builds with one release number have two kinds of keys."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from kvaudit.api.evidence import Evidence
from kvaudit.audit.detection import Fit, best_fit
from kvaudit.core.numbering import Numbering
from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.schemes.catalog import newest, variant_of
from kvaudit.schemes.shortened import in_full

_SAMPLE = 48


def default_new_scheme(
    old: Fit, recorded: Scheme | None, evidence: Evidence, stored: Numbering
) -> Scheme:
    """The newest scheme, or its variant if the manifest or a stored key shows that."""
    usual, size = newest(in_full(old.scheme)), old.block_size
    variant = variant_of(usual)
    if variant is None or recorded:
        return variant if variant and recorded == variant else usual
    # Only salted keys differ. A sample may hold none, and then all of the evidence is read.
    for read in (partial(evidence.sample, _SAMPLE), evidence.again):
        salted = _salted_first_blocks(read(), size)
        if best_fit(stored, salted, [variant], [size], depth=1):
            return variant
        if best_fit(stored, salted, [old.scheme], [size], depth=1):
            break
    return usual


def _salted_first_blocks(requests: Iterable[Request], block_size: int) -> list[Request]:
    """The first block of each salted scope's last request."""
    found: dict[Scope, Request] = {}
    for request in requests:
        if request.scope.get("salt") is not None:
            head = request.head(block_size)
            found[request.scope] = replace(head, tokens=head.tokens.copy())  # frees the prompt
    return list(found.values())
