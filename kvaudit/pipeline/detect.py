"""Stage 2: finds the scheme and the block size that wrote the target, by recomputing keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from kvaudit.audit.detection import BLOCK_SIZES, Fit, best_fit
from kvaudit.core.entries import StoredKeys
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Notice
from kvaudit.core.links import Sample
from kvaudit.core.numbering import FINGERPRINT_WORDS, Numbering
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import (
    also_announced,
    candidates,
    get_cache_scheme,
    lineage,
    newest,
    only_generation,
    variant_of,
    with_lookahead,
)
from kvaudit.pipeline import ledgers
from kvaudit.pipeline.open import Inputs
from kvaudit.pipeline.options import ScanOptions
from kvaudit.schemes.views import in_full, shortened

SAMPLES = ((48, 8), (256, 48))
"""Requests to try, and blocks of each: a quick look, then a deeper one if nothing fits."""
_REVERSED = Notice(
    "layout",
    "These names hold the first 8 bytes of each key, reversed, as llm-d wrote them before February "
    "2026. A migration keeps that spelling, and a later llm-d does not look it up.",
)


@dataclass(frozen=True)
class Choice:
    line: list[Scheme]
    """Every generation that may have written the cache, oldest first, and then the new scheme."""
    stated: Scheme | None
    """The oldest scheme that wrote the cache, if `--from` or a snapshot's manifest names it."""
    new: Scheme
    block_size: int
    recorded: Scheme | None = None
    """The scheme in a snapshot's manifest."""
    has_random_root: bool = False
    """If so, stored keys cannot be recomputed. Hashing only shows which requests collide."""

    def since(self, old: Scheme) -> list[Scheme]:
        return self.line[self.line.index(old) :]

    @property
    def stated_generations(self) -> list[Scheme]:
        return [*self.since(self.stated), self.new] if self.stated else []

    @property
    def index_writers(self) -> list[Scheme]:
        """The generations that may have written a snapshot's index."""
        if self.recorded is None or self.stated is None:
            return self.line if self.has_random_root else []
        line = self.since(self.stated)
        return line[: [scheme.name for scheme in line].index(self.recorded.name) + 1]


class Detected(NamedTuple):
    inputs: Inputs
    stored: StoredKeys
    choice: Choice | None
    """None if no scheme fits."""
    notices: tuple[Notice, ...]


def detect(possible_inputs: Iterable[Inputs], options: ScanOptions) -> Detected:
    """Picks the first of `possible_inputs` that a scheme fits. If none fits, it picks the first."""
    unexplained = []
    for inputs in possible_inputs:
        stored = _stored_keys(inputs)
        if not options.names_entries:
            inputs = replace(inputs, target=inputs.target.without_names())
            stored = stored._replace(entries=inputs.target.entries)
        detector = Detector(inputs, options, stored.numbering)
        warnings = (each.warning for each in (detector.stated, detector.asked) if each)
        notices = tuple(Notice("release", f"{warning}.") for warning in warnings if warning)
        if choice := detector.choose():
            notices += (_REVERSED,) * detector.has_reversed_keys
            return Detected(inputs, stored, choice, notices)
        unexplained.append(Detected(inputs, stored, detector.with_random_root(), notices))
    return unexplained[0]


def _stored_keys(inputs: Inputs) -> StoredKeys:
    target = inputs.target
    numbering = Numbering(FINGERPRINT_WORDS if inputs.streams else 2)
    numbering.reserve(len(target.entries) * 21 // 10)  # an old and a new key each, and some evicted
    key, none = target.entries.numbered(numbering), np.empty(0, np.int32)
    evicted_keys = target.hints.evicted_keys
    evicted = none if evicted_keys is None else numbering.number_keys(evicted_keys)
    unfinished = target.unfinished.numbered(numbering) if target.unfinished else none
    return StoredKeys(target.entries, numbering, len(numbering), key, evicted, unfinished)


class Detector:
    def __init__(self, inputs: Inputs, options: ScanOptions, stored: Numbering) -> None:
        self._inputs, self._options, self._stored = inputs, options, stored
        self._target, self._hints = inputs.target, inputs.target.hints
        self._listed = ledgers.listed_schemes(inputs.ledger)
        self.recorded = self._recorded_scheme()
        self.stated = self._parse(options.from_scheme, "--from", self.recorded) or self.recorded
        self.block_size = self._block_size()
        if self.stated and self.stated.release and self._hints.one_writer is not None:
            self.stated = self._as_announced(self.stated)
        self.asked = self._parse(options.to_scheme, "--to", self.stated)

    def choose(self) -> Choice | None:
        """None if no scheme fits."""
        is_random = self.stated and self.stated.unstable and self.stated not in self._listed
        if is_random or self.contradicts_manifest():
            return None
        if self.stated and self.block_size:
            return self._choice(Fit(self.stated, self.block_size))
        if self.stated:
            fit = self._best_fit(self._as_shown(lineage(self.stated)), self.block_size)
            return self._choice(Fit(self.stated, fit.block_size)) if fit else None
        fit = self.best_known_fit(self.block_size)
        return self._choice(fit) if fit else None

    def with_random_root(self) -> Choice | None:
        """The choice when the generation is known, but the engine drew its root hash at random."""
        old, hints = self.stated, self._hints
        if old is None and hints.one_writer is not None:
            old = only_generation(hints.engines[0], hints.key_kind, hints.one_writer)
        size = self.block_size or hints.usual_block_size
        if not (old and old.unstable and size) or self.recorded:
            return None
        new = self.asked or newest(old)
        return Choice(list(dict.fromkeys([old, new])), None, new, size, has_random_root=True)

    def contradicts_manifest(self) -> bool:
        """Whether the manifest's scheme is neither the stated one nor a later generation."""
        if self.stated is None or self.recorded is None:
            return False
        line = lineage(self.stated)
        return all(later.name != self.recorded.name for later in line[line.index(self.stated) :])

    def best_known_fit(self, block_size: int | None) -> Fit | None:
        """The best fit among all schemes of the engines that may have written the target."""
        engines = self._hints.engines or ([self.recorded.engine] if self.recorded else [])
        known = [each for engine in engines for each in candidates(engine, self._hints.key_kind)]
        reaches = {stream.reach for stream in self._inputs.streams}
        known += [scheme for reach in sorted(reaches) for scheme in with_lookahead(known, reach)]
        known += [each for each in self._listed if each.engine in engines and each not in known]
        possible = [scheme for scheme in known if not self._target.rules_out(scheme)]
        return self._best_fit(self._as_shown(possible), block_size)

    def _best_fit(self, schemes: Sequence[Scheme], block_size: int | None) -> Fit | None:
        forms, merged = self._target.entries.forms, self._hints.has_merged_blocks
        allowed = [scheme for scheme in schemes if any(form.allows(scheme) for form in forms)]
        announced = [size for stream in self._inputs.streams for size in stream.block_sizes]
        if ledger := self._inputs.ledger:
            announced += (file.header.block_size for file in ledger.files)
        sizes = [block_size] if block_size else list(dict.fromkeys([*announced, *BLOCK_SIZES]))
        for samples, depth in self._samples() if len(self._stored) else ():
            if fit := best_fit(self._stored, samples, allowed, sizes, depth, merged=merged):
                return fit
        return None

    def _samples(self) -> Iterator[tuple[list[Sample], int]]:
        yield from ((self._inputs.samples(count), depth) for count, depth in SAMPLES)
        # A gateway may have dropped a field from every request.
        count, depth = SAMPLES[0]
        yield [sample.stripped() for sample in self._inputs.logged_samples(count)], depth

    def _as_announced(self, release: Scheme) -> Scheme:
        """Finds which of a release's event hashes the engine was configured to send."""
        others = also_announced(release)
        fit = self._best_fit([release, *others], self.block_size) if others else None
        return fit.scheme if fit else release

    def _choice(self, fit: Fit) -> Choice:
        old = in_full(fit.scheme)
        new = self._new_scheme(fit)
        line = lineage(old)
        names = [scheme.name for scheme in line]
        if new.name in names:
            start, end = names.index(old.name), names.index(new.name)
            if self.recorded and self.recorded.name in names:
                start = max(start, names.index(self.recorded.name))
            line = line[: max(end, start if self.stated else 0) + 1]
        if self.recorded:
            line = line[line.index(old) :]
        if self._hints.one_writer is not None:  # drop releases whose events look different
            (form,) = self._target.entries.forms
            line = [each for each in line if each == old or form.allows(*self._as_shown([each]))]
        line = [*(new if each == new else each for each in line), *([new] * (new not in line))]
        stated, new = self._as_shown([old, new])
        return Choice(
            self._as_shown(line), self.stated and stated, new, fit.block_size, self.recorded
        )

    def _new_scheme(self, fit: Fit) -> Scheme:
        old, spec = in_full(fit.scheme), self._options.to_scheme
        new = in_full(self._parse(spec, "--to", old) or self._newest(fit))
        new = self._target.new_scheme(new, is_default=spec is None)
        if new.release and any(old == each for each in also_announced(new)):
            new = newest(old)
        is_store = self._hints.one_writer is None and self._hints.key_kind == "storage"
        if new.kind == "event" and is_store and not self.recorded:
            raise InputError(
                f"--to {new.name} is a scheme of event hashes, and a store needs storage keys. "
                f"Name a release instead, as in --to {new.engine}@RELEASE"
            )
        if ledger := self._inputs.ledger:
            if spec is None:
                return ledgers.newest_listed(ledger, old, new)
            ledgers.require_keys(ledger, new)
        if new.unstable:
            raise InputError(f"--to {new}: {new.unstable}")
        return new

    def _newest(self, old: Fit) -> Scheme:
        """The newest scheme. If it has two variants, the stored keys show which one is in use."""
        usual, size = newest(in_full(old.scheme)), old.block_size
        variant = variant_of(usual)
        if variant is None or self.recorded:
            return variant if variant and self.recorded == variant else usual
        # Only salted keys differ. A sample may hold none, and then all of the evidence is read.
        inputs = self._inputs
        for read in partial(inputs.samples, SAMPLES[0][0]), partial(inputs.samples_of_scopes, size):
            salted = [sample.salted() for sample in read()]
            if best_fit(self._stored, salted, [variant], [size], depth=1):
                return variant
            if best_fit(self._stored, salted, [old.scheme], [size], depth=1):
                break
        return usual

    def _as_shown(self, schemes: Sequence[Scheme]) -> list[Scheme]:
        """Adapts the schemes to the way the target's names show keys, such as shortened."""
        viewed = map(self._target.view, schemes)
        if not self._hints.short_keys:
            return list(viewed)
        return [shortened(scheme, is_reversed=self.has_reversed_keys) for scheme in viewed]

    @cached_property
    def has_reversed_keys(self) -> bool:
        """A store's short names have two spellings, and only recomputing tells them apart."""
        if not self._hints.short_keys or self._hints.one_writer is not None:
            return False
        stated = lineage(self.stated) if self.stated and not self.stated.unstable else []
        whole = [*stated, *(each for engine in self._hints.engines for each in candidates(engine))]

        def fits(*, is_reversed: bool) -> bool:
            schemes = [shortened(scheme, is_reversed=is_reversed) for scheme in whole]
            return self._best_fit(schemes, self.block_size) is not None

        return not fits(is_reversed=False) and fits(is_reversed=True)

    def _recorded_scheme(self) -> Scheme | None:
        try:
            return None if self._hints.scheme is None else get_cache_scheme(self._hints.scheme)
        except InputError as error:
            raise InputError(f"{self._target.label}/manifest.json: {error}") from None

    def _parse(self, spec: str | None, flag: str, inherit: Scheme | None = None) -> Scheme | None:
        if spec is None:
            return None
        try:
            scheme = get_cache_scheme(spec, inherit=inherit, kind=self._hints.key_kind)
        except InputError as error:
            raise InputError(f"{flag}: {error}") from None
        engines = self._hints.engines
        if engines and scheme.engine not in engines and len(self._target.entries):
            mismatch = (
                f"{flag} {scheme.name} is for {scheme.engine}, but {self._target.label} was "
                f"written by {' or '.join(engines)}"
            )
            others = (each.text for each in self._target.notices if each.code == "unaudited-names")
            raise InputError(". ".join([mismatch, *(text.removesuffix(".") for text in others)]))
        return scheme

    def _block_size(self) -> int | None:
        given, recorded = self._options.block_size, self._hints.block_size
        if given and recorded and given != recorded:
            raise InputError(f"--block-size is {given}, but {self._target.label} says {recorded}")
        return given or recorded
