"""The target of a scan that is given none: an entry for each distinct key in the evidence."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kvaudit.core.columns import Column, Table
from kvaudit.core.entries import Entries, Form, SchemeHints
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Notice
from kvaudit.core.hasher import Hasher, suffix_of
from kvaudit.core.numbering import Numbering
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import get_scheme
from kvaudit.evidence.ledger.file import LedgerFile
from kvaudit.evidence.ledger.source import LedgerEvidence
from kvaudit.evidence.requests import Tally
from kvaudit.evidence.source import Evidence
from kvaudit.pipeline.options import ScanOptions
from kvaudit.stores.target import Target

_NO_SCHEME = (
    "Without a TARGET there are no stored keys to detect the scheme from. Pass --from with the "
    "release that served these requests, as in --from vllm@0.30, and its --block-size."
)


class EvidenceTarget(Target):
    @property
    def label(self) -> str:
        return "the evidence"


def evidence_target(log: Evidence, ledgers: Sequence[LedgerFile], options: ScanOptions) -> Target:
    spec, size, listed = options.from_scheme, options.block_size, None
    if ledgers:
        # The oldest engine's ledger has the most generations.
        header = max((each.header for each in ledgers), key=lambda each: len(each.schemes))
        listed = None if spec else header.schemes[0]
        spec, size = spec or listed, size or header.block_size
        log = LedgerEvidence(ledgers, log, ())
    if spec is None or size is None:
        none = Entries(np.empty((0, 1), np.uint8), np.empty(0, np.int32), [], np.empty(0, np.bool_))
        doubt = Notice("no-scheme", _NO_SCHEME, is_doubt=True)
        return EvidenceTarget(Path(), "evidence", none, SchemeHints(), (doubt,))
    try:
        scheme = get_scheme(spec)
    except InputError as error:
        source = "the ledger's header" if listed else "--from"
        raise InputError(f"{source}: {error}") from None
    hints = SchemeHints((scheme.engine,), scheme.kind, scheme=listed, block_size=size)
    return EvidenceTarget(Path(), "evidence", _entries(log, scheme, size), hints)


def _entries(log: Evidence, scheme: Scheme, block_size: int) -> Entries:
    seen, keys, form = Numbering(words=2), Column(np.uint8, scheme.key_size), Column(np.int32)
    forms: Table[Form] = Table()
    for links in log.links(Hasher([scheme], block_size, keep=scheme), Tally()):
        assert links.new_keys is not None
        known, rows = len(seen), np.flatnonzero(links.has_key[0])
        numbers, firsts = np.unique(seen.number(links.fingerprints[0][rows]), return_index=True)
        new = rows[firsts[numbers >= known]]
        own = forms.ids(Form(scheme.key_size, suffix_of(scheme, each)) for each in links.scopes)
        keys.extend(links.new_keys[new])
        form.extend(np.repeat(own[links.scope], links.counts)[new])
    return Entries(keys.values, form.values, forms.values, np.zeros(len(form), np.bool_))
