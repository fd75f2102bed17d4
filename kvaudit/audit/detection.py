"""Finds the scheme and block size that wrote a cache, by recomputing keys and looking them up."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from kvaudit.audit.statuses import Facts, Index
from kvaudit.core.columns import NONE, Ids, key_bytes, marked
from kvaudit.core.hasher import RequestSample
from kvaudit.core.links import Sample, SampledKeys
from kvaudit.core.numbering import Numbering, fingerprints, suffix_marks
from kvaudit.core.scheme import Scheme

BLOCK_SIZES = tuple(2**power for power in range(11))
MAX_CHAINS_RETRIED = 256
_USUAL_SIZES = (16, 32, 64, 256)


@dataclass(frozen=True)
class Fit:
    scheme: Scheme
    block_size: int


def best_fit(
    stored: Numbering,
    samples: Sequence[Sample],
    schemes: Sequence[Scheme],
    block_sizes: Iterable[int],
    depth: int,
    *,
    merged: bool = False,
) -> Fit | None:
    """The scheme and block size that reproduce the most stored keys. Earlier ones win ties.

    It hashes the first `depth` blocks of each sampled request. `merged` says that the cache held
    two blocks under one key. Ties then go to the scheme that makes the fewest distinct keys.
    """
    best, most, is_settled = None, (0, 0, 0), False
    sizes = list(block_sizes)
    for size in sorted(sizes, key=lambda size: size not in _USUAL_SIZES):
        by_sample = [sample.keys(schemes, size, depth) for sample in samples]
        for scheme, *sampled in zip(schemes, *by_sample, strict=True):
            matches, made = _count_matches(stored, scheme, sampled)
            score = matches, -made * (merged or scheme.last_only), -sizes.index(size)
            if matches and score > most:
                best, most = Fit(scheme, size), score
                # Stop once most keys match. But go on if the scheme has keys that fit several
                # block sizes: those of a short last block, or of a whole prefix.
                is_settled = 2 * matches > made and not (scheme.short_blocks or scheme.last_only)
        if is_settled:
            break
    return best


def _count_matches(
    stored: Numbering, scheme: Scheme, sampled: Sequence[SampledKeys]
) -> tuple[int, int]:
    """How many of the sample's keys are stored, and an upper bound on how many it has."""
    keys = list(set[tuple[bytes, str]]().union(*(each.keys for each in sampled)))
    words = fingerprints(key_bytes((key for key, _ in keys), scheme.key_size), scheme.key_size)
    words ^= suffix_marks([suffix for _, suffix in keys])
    made = len(keys) + sum(each.refused_tokens for each in sampled)
    return int(np.count_nonzero(stored.find(words) != NONE)), made


def fit_miskeyed(index: Index, schemes: Sequence[Scheme], block_size: int) -> Fit | None:
    """The scheme that best explains the index lines which do not hash to their recorded key."""
    observed, records = index.observed, index.observed.records
    lines = index.miskeyed & observed.whole
    if not (schemes and lines.any()):
        return None
    stored = Numbering()
    stored.number(observed.fingerprints[lines])
    sample = [records.request(path) for path in islice(records.paths(lines), MAX_CHAINS_RETRIED)]
    return best_fit(stored, [RequestSample(sample)], schemes, [block_size], depth=len(records))


@dataclass(frozen=True)
class Generations:
    """Which of an engine's generations the entries show to have written the cache."""

    oldest: Scheme | None
    """The oldest that explains an entry which no newer one does. None if none explains any."""
    fitting: tuple[Scheme, ...]
    """All that explain any entry, oldest first."""


def generations_shown(facts: Facts, line: Sequence[Scheme], evicted: Ids) -> Generations:
    """`line` are the engine's generations, oldest first.

    A generation explains an entry if a block claims its key under that generation, and its name has
    a form that the generation writes. `evicted` keys count as entries of the target's first form.
    """
    key = np.concatenate((facts.key, evicted))
    form = np.concatenate((facts.entries.form, np.zeros_like(evicted)))
    explained = np.zeros(len(key), np.bool_)
    oldest, fitting = None, []
    for scheme in reversed(line):
        explains = marked(facts.blocks.keys[scheme], facts.blocks.key_count)[key]
        explains &= np.array([each.allows(scheme) for each in facts.entries.forms], np.bool_)[form]
        if explains.any():
            fitting.append(scheme)
        ties = oldest is not None and oldest.variant and np.array_equal(explains, explained)
        if ties or (explains & ~explained).any():
            oldest = scheme
        explained |= explains
    return Generations(oldest, tuple(reversed(fitting)))
