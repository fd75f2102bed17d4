"""Stage 5 of `invalidate`: finds the entries that the selectors remove."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from kvaudit.audit import engine_pool
from kvaudit.audit.blocks import Blocks
from kvaudit.audit.labels import listing
from kvaudit.audit.reach import may_be_claimed, may_have_copied, reaching, with_descendants
from kvaudit.audit.statuses import Facts
from kvaudit.core.columns import NONE, Mask, Words, marked
from kvaudit.core.entries import UNSAFE, Entries, Status
from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.core.findings import Notice
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.core.selection import ByAdapter, ByTenant, ScopeIndex, Selector, joined
from kvaudit.engines.catalog import candidates, salt_ids, scheme_label
from kvaudit.evidence.salts import read_salts
from kvaudit.migration.plan import plan_removal
from kvaudit.pipeline.audit import Audit, Explanation
from kvaudit.pipeline.options import InvalidateOptions, paths
from kvaudit.pipeline.plan import Planned
from kvaudit.stores.target import UNMOVED, Renaming, Target


class _Removal(NamedTuple):
    entries: Mask
    unfinished: Mask
    """Which of the target's temporary files are removed."""
    unattributed: int
    """How many entries stay although they may match a selector."""
    unmatched: list[str]
    """The selectors that neither the evidence nor a stored name shows."""
    notes: list[str]


class _Named(NamedTuple):
    entries: Mask
    """The entries whose file names show a selected tenant."""
    by_selector: list[bool]
    """Whether any name shows it."""


def read_selectors(options: InvalidateOptions) -> list[Selector]:
    words = [options.adapters] if isinstance(options.adapters, str) else options.adapters
    tenants = [each for file in paths(options.salt_files) for each in read_salts(file, salt_ids())]
    if not (words or tenants or paths(options.prompts) or options.unknown):
        raise InputError(
            "choose what to remove: pass --adapter, --salt-file, --prompts or --unknown"
        )
    return [*map(ByAdapter, words), *tenants]


def intent_of(selectors: Sequence[Selector], options: InvalidateOptions) -> object:
    """What identifies this command in a journal. Released journals hold a digest of this value."""
    words = [each.word for each in selectors if isinstance(each, ByAdapter)]
    tenants = (each for each in selectors if isinstance(each, ByTenant))
    salts = [scope.fields for tenant in tenants for scope in tenant.spellings]
    files = [file.name for file in paths(options.prompts)]
    return "invalidate", words, salts, files, options.unknown


def select(audit: Audit, selectors: Sequence[Selector], options: InvalidateOptions) -> Planned:
    """Raises NotEnoughEvidence if neither evidence nor file names show which entries match."""
    target = audit.target
    if paths(options.prompts) and not audit.evidence.prompt_tally.requests:
        raise InputError("the --prompts file has no request, so it selects nothing")
    named = _named_for(target, target.entries, selectors)
    if audit.explanation is None:
        removal = _by_names_alone(audit, selectors, named, unknown=options.unknown)
    else:
        removal = _by_evidence(audit, audit.explanation, selectors, named, unknown=options.unknown)
    notices = (
        *(Notice("removal", text) for text in removal.notes),
        *(Notice("may-remain", text, is_doubt=True) for text in _what_may_remain(target, removal)),
    )
    renaming = Renaming.keeping(target.entries, ~removal.entries, ~removal.unfinished)
    return Planned(plan_removal(removal.entries), notices, UNMOVED, renaming, removal.unattributed)


def _by_names_alone(
    audit: Audit, selectors: Sequence[Selector], named: _Named, *, unknown: bool
) -> _Removal:
    removed = named.entries
    if len(removed) and (unknown or not removed.any()):
        doubts = (notice.text for notice in audit.notices if notice.is_doubt)
        raise NotEnoughEvidence("\n".join(["nothing was invalidated.", *doubts]))
    logged = ScopeIndex(list(audit.evidence.logged))
    unmatched = [
        str(each)
        for each, by_name in zip(selectors, named.by_selector, strict=True)
        if not (by_name or each.matching(logged))
    ]
    unfinished = np.ones(len(audit.unfinished_key), np.bool_)
    staying = int(np.count_nonzero(~removed))
    return _Removal(removed, unfinished, staying, unmatched, list(_unfinished_note(unfinished)))


def _by_evidence(
    audit: Audit,
    explanation: Explanation,
    selectors: Sequence[Selector],
    named: _Named,
    *,
    unknown: bool,
) -> _Removal:
    target, facts, schemes = audit.target, explanation.facts, explanation.generations
    count = facts.blocks.key_count
    index = ScopeIndex(list(chain.from_iterable(_all_scopes(facts))))
    matches = [each.matching(index) for each in selectors]
    has_entries, holds = _scopes_with_entries(explanation), {}
    temporary = _named_for(target, target.unfinished, selectors)
    unmatched = []
    for each, scopes, by_name, by_temporary in zip(
        selectors, matches, named.by_selector, temporary.by_selector, strict=True
    ):
        if scopes or by_name or by_temporary:
            holds[str(each)] = by_name or has_entries[scopes].any()
        else:
            unmatched.append(str(each))
    keys = _selected(explanation, _mask(matches, len(index.scopes)))
    notes: list[str] = []
    if explanation.prompts.rows:
        rows, unseen = _prompt_blocks(explanation)
        of_prompts = facts.blocks.keys_of(schemes, rows)
        keys |= of_prompts
        holds["the prompts"] = of_prompts[facts.key].any()
        notes += _other_namespaces(explanation, rows, of_prompts)
        unmatched += (f"the prompt at {location}" for location in unseen)

    unattributed = _unattributed(explanation, selectors)
    lost = target.missing() | (unattributed & unknown)
    keys |= marked(facts.key[lost | named.entries], count)
    keys = with_descendants(facts, schemes, keys | _through_pool(explanation, selectors, keys))
    removed = keys[facts.key]
    # No engine reads a temporary file, so remove each unless it belongs to a request that stays.
    unfinished = (keys | (explanation.judgement.claims.owner == NONE))[audit.unfinished_key]

    if absent := [name for name, has_any in holds.items() if not has_any]:
        notes.append(f"No entry is known to belong to {listing(absent)}.")
    if missing := np.count_nonzero(target.missing()):
        notes.append(
            f"Entries without a page, also removed with all that is built on them: {missing:,}."
        )
    notes += (*_unfinished_note(unfinished), *_what_stays(explanation, ~removed))
    staying = int(np.count_nonzero(unattributed & ~removed))
    return _Removal(removed, unfinished, staying, unmatched, notes)


def _what_may_remain(target: Target, removal: _Removal) -> Iterator[str]:
    if removal.unattributed:
        yield (
            f"Entries that stay because their owner is unknown: {removal.unattributed:,}. "
            "Add their requests to the log, or remove them too with --unknown."
        )
    if removal.unmatched:
        yield (
            f"No request or file name matches {listing(removal.unmatched, most=10)}. "
            "Check the spelling, and that the log is complete."
        )
    if not len(target.entries) and not target.unfinished:
        yield f"No entry was found in {target.label}. Check the path, and --only if you set it."
    if target.unplanned_files:
        yield (
            f"Temporary files in the listing that the plan leaves out: {target.unplanned_files:,}. "
            "They may hold the same KV, and no engine reads them. Delete them, and make a new "
            "listing."
        )


def _unfinished_note(unfinished: Mask) -> Iterator[str]:
    if count := np.count_nonzero(unfinished):
        yield f"Temporary files also removed, because they may hold the same KV: {count:,}."


def _prompt_blocks(explanation: Explanation) -> tuple[Mask, list[Location]]:
    """The prompts' blocks in any field order, and the prompts that the cache never saw."""
    facts, blocks = explanation.facts, explanation.facts.blocks
    block = _block_numbers(blocks)
    own = np.concatenate(list(explanation.prompts.rows.values()))
    rows = np.isin(block, block[own])
    # With lookahead, a key also covers later tokens, so equal blocks can have different keys.
    if explanation.old.reach:
        is_respelled = ~np.isin(blocks.scope, blocks.scope[own])
        rows = marked(own, len(blocks))[:-1] | (rows & is_respelled)
    is_seen = np.ones(len(blocks), np.bool_)
    is_seen[explanation.prompts.unlogged] = False
    held = marked(np.concatenate([facts.key, *(k for _, k in facts.recorded)]), blocks.key_count)
    for scheme in explanation.generations:
        is_seen |= held[blocks.keys[scheme]]
    seen = set(block[rows & is_seen].tolist())
    prompts = explanation.prompts.rows.items()
    return rows, [at for at, each in prompts if at and seen.isdisjoint(block[each].tolist())]


def _block_numbers(blocks: Blocks) -> Words:
    """A number for each row. Rows with the same tokens and namespace get the same one."""
    return blocks.content + blocks.scopes.namespace[blocks.scope].astype(np.uint64)


def _through_pool(explanation: Explanation, selectors: Sequence[Selector], keys: Mask) -> Mask:
    """The keys of chunks that the engine in front may have computed from the selected KV."""
    blocks, schemes = explanation.facts.blocks, explanation.generations
    if blocks.pool is None:
        return keys
    pool = blocks.pool.blocks
    theirs = engine_pool.pool_rows_of(blocks, schemes, keys)
    # A request shorter than a chunk is only in the engine in front.
    index = ScopeIndex(pool.scopes.values)
    theirs |= _mask((each.matching(index) for each in selectors), len(pool.scopes))[pool.scope]
    suspect = engine_pool.suspect_blocks(blocks, schemes, explanation.judgement.claims.shared)
    return engine_pool.built_on(
        blocks, schemes, engine_pool.same_pool_key(blocks.pool, theirs) & suspect
    )


def _all_scopes(facts: Facts) -> list[Sequence[Scope]]:
    """The blocks' scopes, and then those of each of `facts.recorded`."""
    return [facts.blocks.scopes.values, *(each.records.scopes for each, _ in facts.recorded)]


def _mask(chosen: Iterable[list[int]], count: int) -> Mask:
    return marked(np.fromiter(chain.from_iterable(chosen), np.int32), count)[:-1]


def _split(facts: Facts, answers: Mask) -> list[Mask]:
    """By list of `_all_scopes`. Selectors are asked about all at once, to resolve a name alike."""
    return np.split(answers, np.cumsum(list(map(len, _all_scopes(facts))))[:-1])


def _selected(explanation: Explanation, chosen: Mask) -> Mask:
    """The keys whose pages may hold KV of the chosen ones of `_all_scopes`."""
    facts, schemes = explanation.facts, explanation.generations
    scopes, *recorded = _split(facts, chosen)
    reached = [group for group in facts.unsettled if scopes[group].any()]
    rows = np.isin(facts.blocks.scope, np.concatenate([np.flatnonzero(scopes), *reached]))
    keys = facts.blocks.keys_of(schemes, rows)
    keys |= may_have_copied(facts, explanation.judgement, schemes, scopes)
    # A record names its own scope, so it counts even if its parent is missing.
    for (observed, key), matches in zip(facts.recorded, recorded, strict=True):
        keys |= marked(key[matches[observed.records.scope]], facts.blocks.key_count)
    return keys


def _scopes_with_entries(explanation: Explanation) -> Mask:
    """For each of `_all_scopes`, whether `_selected` would find an entry for it."""
    facts = explanation.facts
    stored = marked(facts.key, facts.blocks.key_count)
    recorded = (
        marked(observed.records.scope[stored[key]], len(observed.records.scopes))[:-1]
        for observed, key in facts.recorded
    )
    logged = reaching(facts, explanation.judgement, explanation.generations)
    return np.concatenate([logged, *recorded])


def _unattributed(explanation: Explanation, selectors: Sequence[Selector]) -> Mask:
    facts, judgement, schemes = explanation.facts, explanation.judgement, explanation.generations
    unsure: Mask = judgement.status == Status.UNKNOWN
    if facts.index is not None:
        return unsure
    keys = np.zeros(facts.blocks.key_count + 1, np.bool_)
    every_scope = list(chain.from_iterable(_all_scopes(facts)))
    for selector in joined(selectors):
        scopes, *recorded = _split(facts, np.array(selector.hiding(every_scope), np.bool_))
        by_events = any(hides.any() for hides in recorded)
        keys |= may_be_claimed(facts, judgement.claims, schemes, scopes, by_events=by_events)
    if keys.any():
        unsure |= with_descendants(facts, schemes, keys)[facts.key]
    unsure |= judgement.claims.owner[facts.key] == NONE
    # What looks like a dropped field may be a request that is missing from the log.
    if facts.dropped:
        sent = facts.as_sent.blocks
        logged = sent.keys_of(schemes, np.ones(len(sent), np.bool_))
        unsure |= facts.dropped_keys(schemes)[facts.key] & ~logged[facts.key]
    return unsure


def _what_stays(explanation: Explanation, stays: Mask) -> Iterator[str]:
    unsafe = np.isin(explanation.judgement.status, UNSAFE)
    if count := np.count_nonzero(unsafe & stays):
        yield f"Unsafe entries that were not selected: {count:,}. Run `kvaudit scan` to see why."
    merging = (scheme for scheme, trial in explanation.trials.items() if trial.can_merge())
    if stays.any() and not explanation.facts.records_writers and (scheme := next(merging, None)):
        yield (
            f"{scheme_label(scheme.name)} can give two namespaces the same key. If a request is "
            "missing from the evidence, its KV may remain under another namespace's key."
        )


def _named_for(target: Target, entries: Entries | None, selectors: Sequence[Selector]) -> _Named:
    """Entries whose file names contain a tenant. They can be selected without evidence."""
    if entries is None or not any(form.suffix for form in entries.forms):
        return _Named(np.zeros(len(entries or ()), np.bool_), [False] * len(selectors))
    schemes = [target.view(candidates(engine)[0]) for engine in target.hints.engines]
    suffixes = {n: f"{entries.forms[n].suffix}@" for n in np.unique(entries.form).tolist()}
    by_segment = defaultdict(list)
    for number, suffix in suffixes.items():
        for segment in set(suffix.split("@")):
            by_segment[segment].append(number)

    def forms_with(parts: list[str]) -> Iterator[int]:
        # What follows a part's last "@" is a whole segment of any suffix that has the part.
        likely = (by_segment[part.rpartition("@")[2]] for part in parts if "@" in part)
        fewest: Collection[int] = min(likely, key=len, default=suffixes)
        return (n for n in fewest if all(f"{part}@" in suffixes[n] for part in parts))

    forms = [
        [number for parts in _suffixes(schemes, each) for number in forms_with(parts)]
        for each in selectors
    ]
    return _Named(_mask(forms, len(entries.forms))[entries.form], list(map(bool, forms)))


def _suffixes(schemes: Sequence[Scheme], selector: Selector) -> Iterator[list[str]]:
    """For each spelling that a file name can show in full, the suffix for its salt or each tag."""
    spellings = selector.spellings if isinstance(selector, ByTenant) else ()
    # A suffix shows one field, so it would match too much for a selector with several.
    for scheme, scope in product(schemes, (each for each in spellings if len(each.fields) == 1)):
        parts = [Scope((("tags", (tag,)),)) for tag in scope.tags] or [scope]
        with suppress(ValueError):
            if all(suffixes := list(map(scheme.suffix, parts))):
                yield suffixes


def _other_namespaces(explanation: Explanation, rows: Mask, keys: Mask) -> Iterator[str]:
    facts, blocks = explanation.facts, explanation.facts.blocks
    # With lookahead, the prompt's own namespace can have equal blocks under other keys.
    block = _block_numbers(blocks)
    alike = np.isin(blocks.content, blocks.content[rows]) & ~np.isin(block, block[rows])
    elsewhere = blocks.keys_of(explanation.generations, alike) & ~keys
    if count := np.count_nonzero(elsewhere[facts.key]):
        yield (
            f"Entries that hold the same tokens for other namespaces: {count:,}. To remove them, "
            "repeat each prompt in --prompts with those salts and adapters."
        )
