"""From a survey and a selection to the entries that must go."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvaudit.api.explanation import Explanation
from kvaudit.api.survey import Survey
from kvaudit.audit.keys import marked
from kvaudit.audit.labels import listing
from kvaudit.audit.reach import keys_of, with_descendants
from kvaudit.core.columns import NONE, Mask
from kvaudit.core.entries import Status
from kvaudit.core.errors import NotEnoughEvidence
from kvaudit.core.scope import Scope
from kvaudit.core.selection import ByTenant, Selector
from kvaudit.schemes import candidates
from kvaudit.stores.target import Target


@dataclass(frozen=True, repr=False, eq=False)
class Removal:
    removed: Mask
    unattributed: int
    """Entries that stay, and may be the selected ones' for all that the evidence shows."""
    notes: list[str]

    @property
    def doubts(self) -> Iterator[str]:
        if self.unattributed:
            yield (
                f"Entries that no evidence attributes, and that stay: {self.unattributed:,}. "
                "Add their requests, or remove them too with --unknown."
            )


def select(found: Survey, selectors: Sequence[Selector], *, unknown: bool) -> Removal:
    """Raises NotEnoughEvidence where no entry can be told from any other."""
    explanation = found.explanation
    named = [_named_for(found.target, selector) for selector in selectors]
    removed = np.any([np.zeros(len(found.status), np.bool_), *named], axis=0)
    if explanation is None:
        if len(removed) and (unknown or not removed.any()):
            raise NotEnoughEvidence("\n".join(["nothing was invalidated.", *found.doubts]))
        return Removal(removed, int(np.count_nonzero(~removed)), [])

    facts, schemes = explanation.facts, explanation.generations
    unattributed = _unattributed(explanation, selectors)
    chosen = {str(each): _keys_selected(explanation, each) for each in selectors}
    for each, by_name in zip(selectors, named, strict=True):
        chosen[str(each)] |= marked(facts.key[by_name], facts.blocks.key_count)
    notes: list[str] = []
    if found.evidence.prompt_rows:
        rows = marked(np.concatenate(found.evidence.prompt_rows), len(facts.blocks))[:-1]
        chosen["the prompts"] = keys_of(facts, schemes, rows)
        notes += _other_namespaces(explanation, rows, chosen["the prompts"])

    lost = found.target.missing() | (unattributed & unknown)
    keys = np.any([marked(facts.key[lost], facts.blocks.key_count), *chosen.values()], axis=0)
    removed = with_descendants(facts, schemes, keys)[facts.key]
    if absent := [name for name, keys in chosen.items() if not keys[facts.key].any()]:
        notes.append(f"No entry is known to belong to {listing(absent)}.")
    if missing := np.count_nonzero(found.target.missing()):
        notes.append(f"Entries that have no page, and go too with their descendants: {missing:,}.")
    return Removal(removed, int(np.count_nonzero(unattributed & ~removed)), notes)


def _keys_selected(explanation: Explanation, selector: Selector) -> Mask:
    facts = explanation.facts
    blocks = facts.blocks
    rows = np.array(selector.matching(blocks.scopes.values), np.bool_)[blocks.scope]
    keys = keys_of(facts, explanation.generations, rows)
    for observed, key in facts.recorded:  # a record says whose it is, even off a broken chain
        records = observed.records
        # With the log's scopes, so that a word is not taken for an id where it is a name.
        matches = selector.matching([*records.scopes, *blocks.scopes.values])
        keys |= marked(key[np.array(matches, np.bool_)[records.scope]], blocks.key_count)
    return keys


def _unattributed(explanation: Explanation, selectors: Sequence[Selector]) -> Mask:
    facts, judgement = explanation.facts, explanation.judgement
    unknown: Mask = judgement.status == Status.UNKNOWN
    if facts.index is not None:
        return unknown
    owner, scopes = judgement.claims.owner[facts.key], facts.blocks.scopes.values
    hides = np.array([any(s.is_hidden_in(scope) for s in selectors) for scope in scopes], np.bool_)
    unsure: Mask = unknown | (owner == NONE) | hides[facts.blocks.scope[owner]]
    return unsure


def _named_for(target: Target, selector: Selector) -> Mask:
    """Entries whose names spell the tenant, as LMCache's do. These need no evidence."""
    spellings = selector.spellings if isinstance(selector, ByTenant) else ()
    suffixes = set(_suffixes(target, spellings)) - {""}
    entries = target.entries
    return np.array([form.suffix in suffixes for form in entries.forms], np.bool_)[entries.form]


def _suffixes(target: Target, scopes: Sequence[Scope]) -> Iterator[str]:
    if not any(form.suffix for form in target.entries.forms):
        return
    for engine in target.engines:
        scheme = candidates(engine)[0]
        # A suffix spells one field. A selector with more means only some of its entries.
        for scope in (each for each in scopes if len(each.fields) == 1):
            try:
                yield scheme.suffix(scope)
            except ValueError:
                continue


def _other_namespaces(explanation: Explanation, rows: Mask, keys: Mask) -> Iterator[str]:
    facts = explanation.facts
    alike = np.isin(facts.blocks.content, facts.blocks.content[rows])
    elsewhere = keys_of(facts, explanation.generations, alike) & ~keys
    if count := np.count_nonzero(elsewhere[facts.key]):
        yield (
            f"Entries that hold the same tokens for other namespaces: {count:,}. To remove them, "
            "give each prompt with those salts and adapters too."
        )
