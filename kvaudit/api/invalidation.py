"""From a survey and a selection to the entries that must go."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from kvaudit.api.explanation import Explanation
from kvaudit.api.survey import Survey
from kvaudit.audit.keys import marked
from kvaudit.audit.labels import listing
from kvaudit.audit.reach import keys_of, may_be_claimed, may_have_copied, with_descendants
from kvaudit.audit.statuses import Facts
from kvaudit.core.columns import NONE, Mask
from kvaudit.core.entries import UNSAFE, Status
from kvaudit.core.errors import NotEnoughEvidence
from kvaudit.core.scope import Scope
from kvaudit.core.selection import ByTenant, Selector
from kvaudit.schemes import candidates
from kvaudit.stores.target import Target

_PROMPTS = "the prompts"


@dataclass(frozen=True, repr=False, eq=False)
class Removal:
    removed: Mask
    unattributed: int
    """Entries that stay, and may be the selected ones' for all that the evidence shows."""
    notes: list[str]
    wants_from: bool = False
    """Whether a selector finds entries only under a generation older than the detected one."""

    @property
    def doubts(self) -> Iterator[str]:
        if self.unattributed:
            yield (
                f"Entries that no evidence attributes, and that stay: {self.unattributed:,}. "
                "Add their requests, or remove them too with --unknown."
            )
        if self.wants_from:
            yield (
                "An older generation would have stored what was selected under the names of "
                "entries that stay. Pass --from with the oldest release that wrote here."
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
    count = facts.blocks.key_count
    chosen: dict[str, Mask] = {}
    rows: dict[str, Mask] = {}
    for each, by_name in zip(selectors, named, strict=True):
        rows[str(each)], keys = _selected(explanation, each)
        chosen[str(each)] = keys | marked(facts.key[by_name], count)
    notes: list[str] = []
    if found.evidence.prompt_rows:
        prompts = marked(np.concatenate(found.evidence.prompt_rows), len(facts.blocks))[:-1]
        rows[_PROMPTS], chosen[_PROMPTS] = prompts, keys_of(facts, schemes, prompts)
        notes += _other_namespaces(explanation, prompts, chosen[_PROMPTS])

    unattributed = _unattributed(explanation, selectors)
    lost = found.target.missing() | (unattributed & unknown)
    keys = np.any([marked(facts.key[lost], count), *chosen.values()], axis=0)
    removed = with_descendants(facts, schemes, keys)[facts.key]
    if absent := [name for name, keys in chosen.items() if not keys[facts.key].any()]:
        notes.append(f"No entry is known to belong to {listing(absent)}.")
    if missing := np.count_nonzero(found.target.missing()):
        notes.append(f"Entries that have no page, and go too with their descendants: {missing:,}.")
    notes += _what_stays(explanation, ~removed)
    under_any = (keys_of(facts, list(facts.blocks.keys), rows[name]) for name in absent)
    wants_from = bool(found.ambiguity) and any(k[facts.key[~removed]].any() for k in under_any)
    return Removal(removed, int(np.count_nonzero(unattributed & ~removed)), notes, wants_from)


def _all_scopes(facts: Facts) -> list[Sequence[Scope]]:
    """The blocks' scopes, and then those of each of `facts.recorded`."""
    return [facts.blocks.scopes.values, *(each.records.scopes for each, _ in facts.recorded)]


def _ask(question: Callable[[Sequence[Scope]], list[bool]], facts: Facts) -> list[Mask]:
    """An answer for each of `_all_scopes`. They go together, so that a word means one thing."""
    parts = _all_scopes(facts)
    answers = np.array(question(list(chain.from_iterable(parts))), np.bool_)
    return np.split(answers, np.cumsum(list(map(len, parts)))[:-1])


def _selected(explanation: Explanation, selector: Selector) -> tuple[Mask, Mask]:
    """The selector's blocks, and the keys whose pages may hold their KV."""
    facts, schemes = explanation.facts, explanation.generations
    scopes, *recorded = _ask(selector.matching, facts)
    rows = scopes[facts.blocks.scope]
    keys = keys_of(facts, schemes, rows)
    keys |= may_have_copied(facts, explanation.judgement, schemes, scopes)
    # A record says whose it is, even off a broken chain.
    for (observed, key), matches in zip(facts.recorded, recorded, strict=True):
        keys |= marked(key[matches[observed.records.scope]], facts.blocks.key_count)
    return rows, keys


def _unattributed(explanation: Explanation, selectors: Sequence[Selector]) -> Mask:
    facts, judgement, schemes = explanation.facts, explanation.judgement, explanation.generations
    unsure: Mask = judgement.status == Status.UNKNOWN
    if facts.index is not None:
        return unsure
    keys = np.zeros(facts.blocks.key_count + 1, np.bool_)
    for selector in selectors:
        scopes, *recorded = _ask(selector.hiding, facts)
        by_events = any(hides.any() for hides in recorded)
        keys |= may_be_claimed(facts, judgement.claims, schemes, scopes, by_events=by_events)
    if keys.any():
        unsure |= with_descendants(facts, schemes, keys)[facts.key]
    unsure |= judgement.claims.owner[facts.key] == NONE
    return unsure


def _what_stays(explanation: Explanation, stays: Mask) -> Iterator[str]:
    unsafe = np.isin(explanation.judgement.status, UNSAFE)
    if count := np.count_nonzero(unsafe & stays):
        yield f"Unsafe entries that were not selected: {count:,}. `kvaudit scan` says why."
    merging = (scheme for scheme, trial in explanation.trials.items() if trial.can_merge())
    if stays.any() and not explanation.facts.records_writers and (scheme := next(merging, None)):
        yield (
            f"{scheme.name} can give two namespaces one key, so a request that is missing from "
            "the evidence may have written an entry that stays."
        )


def _named_for(target: Target, selector: Selector) -> Mask:
    """Entries whose names spell the tenant, as LMCache's do. These need no evidence."""
    spellings = selector.spellings if isinstance(selector, ByTenant) else ()
    wanted, entries = list(_suffixes(target, spellings)), target.entries
    spells = [
        any(all(f"{part}@" in f"{form.suffix}@" for part in parts) for parts in wanted)
        for form in entries.forms
    ]
    return np.array(spells, np.bool_)[entries.form]


def _suffixes(target: Target, scopes: Sequence[Scope]) -> Iterator[list[str]]:
    """For each scope that names can spell in full, the suffix of its salt or of each tag."""
    if not any(form.suffix for form in target.entries.forms):
        return
    for engine in target.engines:
        scheme = target.view(candidates(engine)[0])
        # A suffix spells one field. A selector with more means only some of its entries.
        for scope in (each for each in scopes if len(each.fields) == 1):
            parts = [Scope((("tags", (tag,)),)) for tag in scope.tags] or [scope]
            with suppress(ValueError):
                if all(suffixes := list(map(scheme.suffix, parts))):
                    yield suffixes


def _other_namespaces(explanation: Explanation, rows: Mask, keys: Mask) -> Iterator[str]:
    facts, blocks = explanation.facts, explanation.facts.blocks
    # Where a key reaches past its block, the prompt's own namespace has equal blocks too.
    namespace = blocks.scopes.namespace[blocks.scope].astype(np.uint64)
    block = blocks.content + namespace
    alike = np.isin(blocks.content, blocks.content[rows]) & ~np.isin(block, block[rows])
    elsewhere = keys_of(facts, explanation.generations, alike) & ~keys
    if count := np.count_nonzero(elsewhere[facts.key]):
        yield (
            f"Entries that hold the same tokens for other namespaces: {count:,}. To remove them, "
            "give each prompt with those salts and adapters too."
        )
