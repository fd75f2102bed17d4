"""What becomes of each entry. A plan is data: a dry run shows the very plan that a run applies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kvaudit.audit.blocks import distinct_pairs
from kvaudit.audit.claims import claims
from kvaudit.audit.statuses import Facts, Judgement
from kvaudit.core.columns import NONE, Ids, Mask, Table, at_or_below, marked
from kvaudit.core.entries import Action, Codes, Entries, Form, Status
from kvaudit.core.scheme import Scheme


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """Columns over entries. `block` and `form` mean nothing where the entry is invalidated."""

    action: Codes
    block: Ids
    """The row whose new key the entry gets."""
    form: Ids
    forms: Sequence[Form]
    dropped: dict[str, int]
    """Sound entries that are invalidated all the same, by reason."""

    @property
    def carried(self) -> Mask:
        return np.not_equal(self.action, Action.INVALIDATE)


UNCHAINED = (
    "the old keys leave out the prefix, so kvaudit cannot tell which prompt a page belongs to"
)
PARTIAL = "only events explain them, and events do not show every field"
FIELD_DROPPED = "a request may have written them with one of its fields dropped"
UNHASHABLE = "the new scheme cannot give them a key"
UNCONFIRMED = "the engine gave them other keys than kvaudit computes, as for prompt embeddings"
UNPROVEN = "the model has not checked them"
CONTESTED = "two different blocks would get their new key"
UNNAMED = "their new name cannot be known"
ORPHANED = "the block before them is not migrated"
HALF = "the other half of their pair has been evicted"
DUPLICATE = "another entry gets the same new name"


def plan_removal(removed: Mask) -> Plan:
    """Nothing is renamed, so no entry needs a block."""
    action = np.where(removed, np.int8(Action.INVALIDATE), np.int8(Action.KEEP))
    unused = np.zeros(len(removed), np.int32)
    return Plan(action, unused, unused, (), {})


def carry_nothing(entries: int) -> Plan:
    return plan_removal(np.ones(entries, np.bool_))


def plan_rekeying(
    facts: Facts,
    judgement: Judgement,
    writers: Sequence[Scheme],
    new: Scheme,
    reform: Callable[[Form, str], Form | None],
    unproven: Mask | bool = False,
    halves: Mask | None = None,
) -> Plan:
    """`writers` are the generations that the entries may be from."""
    blocks = facts.blocks
    carried = judgement.status == Status.SOUND
    if not carried.any():
        return carry_nothing(len(carried))
    block = judgement.block.clip(0)
    new_key = blocks.keys[new][block]
    contested = claims(blocks, [new]).shared
    if not facts.records_writers:
        contested |= judgement.claims.shared
    dropped: dict[str, int] = {}

    def drop(reason: str, entries: Mask | bool) -> None:
        if count := int(np.count_nonzero(carried & entries)):
            dropped[reason] = count
            carried[entries] = False

    drop(UNCHAINED, not all(scheme.chained for scheme in writers))
    drop(PARTIAL, blocks.scopes.partial[blocks.scope[block]])
    drop(FIELD_DROPPED, facts.dropped_keys([*writers, new])[facts.key])
    if facts.unconfirmed:
        rows = np.concatenate(facts.unconfirmed)
        drop(UNCONFIRMED, blocks.keys_of([*writers, new], rows)[facts.key])
    drop(UNHASHABLE, new_key == NONE)
    drop(CONTESTED, contested[new_key])
    drop(UNPROVEN, unproven)
    drop(HALF, halves is not None and halves)
    if facts.index is not None:
        drop(ORPHANED, _orphans(facts, block, new, carried))

    form, forms = _new_forms(facts, block, carried, new, reform)
    drop(UNNAMED, form == NONE)
    keep = _same_names(facts.entries, carried & (new_key == facts.key), form, forms)
    drop(DUPLICATE, _repeats(facts.key, new_key, form, carried, keep))
    action = np.full(len(carried), Action.INVALIDATE, np.int8)
    action[carried] = Action.REKEY
    action[carried & keep] = Action.KEEP
    return Plan(action, block, form, forms, dropped)


def _orphans(facts: Facts, block: Ids, new: Scheme, carried: Mask) -> Mask:
    """Index lines whose chain would not be whole in the new index."""
    assert facts.index is not None
    parent, new_keys = facts.index.observed.records.parent, facts.blocks.keys[new]
    parent_gets = new_keys[block[parent.clip(0)]]
    child_needs = new_keys[facts.blocks.parent[block]]
    return at_or_below(parent, ~carried | ((parent >= 0) & (parent_gets != child_needs)))


def _new_forms(
    facts: Facts,
    block: Ids,
    carried: Mask,
    new: Scheme,
    reform: Callable[[Form, str], Form | None],
) -> tuple[Ids, list[Form]]:
    """Forms keep their ids, so an unchanged id is an unchanged form."""
    entries, scopes = facts.entries, facts.blocks.scopes.values
    forms: Table[Form] = Table()
    forms.ids(entries.forms)
    scope = facts.blocks.scope[block[carried]]
    suffixes: Table[str] = Table()
    used = marked(scope, len(scopes)).tolist()
    suffix = suffixes.ids(new.suffix(s) if u else "" for s, u in zip(scopes, used, strict=False))
    pairs, pair_of_entry = distinct_pairs(entries.form[carried], suffix[scope])
    form = entries.form.copy()
    reformed = (reform(entries.forms[f], suffixes.values[s]) for f, s in pairs)
    numbers = [NONE if each is None else forms.id(each) for each in reformed]
    form[carried] = np.array(numbers, np.int32)[pair_of_entry]
    return form, forms.values


def _same_names(entries: Entries, same_key: Mask, form: Ids, forms: Sequence[Form]) -> Mask:
    """Two forms can spell alike, as signed and unsigned do below 2^63. One entry shows if so."""
    rows = np.flatnonzero(same_key & (form != entries.form))
    _, pair_of_row = distinct_pairs(entries.form[rows], form[rows])
    examples = rows[np.unique(pair_of_row, return_index=True)[1]].tolist()
    alike = [forms[form[row]].name(entries.key(row)) == entries.name(row) for row in examples]
    same = same_key.copy()
    same[rows] = np.array(alike, np.bool_)[pair_of_row]
    return same


def _repeats(key: Ids, new_key: Ids, form: Ids, carried: Mask, keep: Mask) -> Mask:
    """All but one of the entries that get one new name. One that has it already stays."""
    taken = np.sort(new_key[carried])  # `bincount` would take 8 bytes for every key
    repeated = marked(taken[1:][taken[1:] == taken[:-1]], int(new_key.max()) + 1)
    rivals: Mask = carried & repeated[new_key]
    entries = np.flatnonzero(rivals)
    entries = entries[np.lexsort((key[entries], ~keep[entries]))]  # a pair's halves win together
    names = new_key[entries].astype(np.int64) << 32 | form[entries]
    rivals[entries[np.unique(names, return_index=True)[1]]] = False
    return rivals
