"""Settles which schemes and block size to hash the evidence with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kvaudit.audit.detection import BLOCK_SIZES, Fit, best_fit
from kvaudit.audit.dropped_fields import stripped_requests
from kvaudit.core.columns import NONE
from kvaudit.core.errors import InputError
from kvaudit.core.numbering import Numbering
from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.engines.catalog import (
    also_announced,
    candidates,
    get_scheme,
    lineage,
    newest,
    only_generation,
    variant_of,
    with_lookahead,
)
from kvaudit.pipeline.evidence import Evidence
from kvaudit.pipeline.options import Options
from kvaudit.schemes.views import in_full, shortened
from kvaudit.stores.target import Target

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


SAMPLES = ((48, 8), (256, 48))
"""Requests to try and blocks of each: a quick look, then a deeper one if nothing fits."""


@dataclass(frozen=True)
class Choice:
    line: list[Scheme]
    """Every generation that may have written the cache, oldest first, and then the new scheme."""
    stated: Scheme | None
    """The oldest writer, if the user or the target says so."""
    new: Scheme
    block_size: int

    def since(self, old: Scheme) -> list[Scheme]:
        return self.line[self.line.index(old) :]


class Chooser:
    def __init__(
        self, target: Target, options: Options, evidence: Evidence, stored: Numbering
    ) -> None:
        self._target, self._options = target, options
        self._evidence, self._stored = evidence, stored
        self.recorded = self._recorded_scheme()
        self.stated = self._parse(options.from_scheme, "--from", self.recorded) or self.recorded
        self.block_size = self._block_size()
        if self.stated and self.stated.release and target.stream is not None:
            self.stated = self._as_announced(self.stated)
        self.asked = self._parse(options.to_scheme, "--to", self.stated)

    def choose(self) -> Choice | None:
        """None if no scheme fits."""
        if self.stated and (self.stated.unstable or self.contradicts_manifest()):
            return None
        if self.stated and self.block_size:
            return self._around(Fit(self.stated, self.block_size))
        if self.stated:
            fit = self._detect(self._viewed(lineage(self.stated)), self.block_size)
            return self._around(Fit(self.stated, fit.block_size)) if fit else None
        fit = self.detect(self.block_size)
        return self._around(fit) if fit else None

    def presume(self) -> Choice | None:
        """A generation that is known to have written here, though its root was drawn at random."""
        target, old = self._target, self.stated
        if old is None and target.stream is not None:
            ((engine, releases),) = target.stream.senders.items()
            old = only_generation(engine, target.hints.key_kind, releases)
        size = self.block_size or (target.stream.block_size if target.stream is not None else None)
        if not (old and old.unstable and size) or self.recorded:
            return None
        new = self.asked or newest(old)
        return Choice(list(dict.fromkeys([old, new])), None, new, size)

    def contradicts_manifest(self) -> bool:
        """Whether the manifest's scheme is neither the stated one nor a later generation."""
        if self.stated is None or self.recorded is None:
            return False
        line = lineage(self.stated)
        return all(later.name != self.recorded.name for later in line[line.index(self.stated) :])

    def detect(self, block_size: int | None) -> Fit | None:
        target = self._target
        engines = target.hints.engines or ([self.recorded.engine] if self.recorded else [])
        known = [
            scheme for engine in engines for scheme in candidates(engine, target.hints.key_kind)
        ]
        reaches = {stream.reach for stream in self._evidence.streams}
        known += [scheme for reach in sorted(reaches) for scheme in with_lookahead(known, reach)]
        possible = [scheme for scheme in known if not target.rules_out(scheme)]
        return self._detect(self._viewed(possible), block_size)

    def _detect(self, schemes: Sequence[Scheme], block_size: int | None) -> Fit | None:
        forms = self._target.entries.forms
        allowed = [scheme for scheme in schemes if any(form.allows(scheme) for form in forms)]
        streams = self._evidence.streams
        announced = (size for stream in streams for size in stream.block_sizes)
        sizes = [block_size] if block_size else list(dict.fromkeys([*announced, *BLOCK_SIZES]))
        merged = self._target.stream is not None and bool((streams[0].restated != NONE).any())
        for sample, depth in self._samples() if len(self._stored) else ():
            if fit := best_fit(self._stored, sample, allowed, sizes, depth, merged=merged):
                return fit
        return None

    def _samples(self) -> Iterator[tuple[list[Request], int]]:
        yield from ((self._evidence.sample(requests), depth) for requests, depth in SAMPLES)
        # A gateway may have dropped a field from every request.
        requests, depth = SAMPLES[0]
        yield stripped_requests(self._evidence.sample(requests, logs_only=True)), depth

    def _as_announced(self, release: Scheme) -> Scheme:
        """A release does not say which of its event hashes the engine was set to send."""
        others = also_announced(release)
        fit = self._detect([release, *others], self.block_size) if others else None
        return fit.scheme if fit else release

    def _around(self, fit: Fit) -> Choice:
        old = in_full(fit.scheme)
        new = self._parse(self._options.to_scheme, "--to", old)
        new = in_full(new or default_new_scheme(fit, self.recorded, self._evidence, self._stored))
        new = self._target.new_scheme(new, is_default=self._options.to_scheme is None)
        if new.release and any(old == each for each in also_announced(new)):
            new = newest(old)
        if new.kind == "event" and self._target.kind in ("store", "listing"):
            raise InputError(f"--to {new.name} gives event hashes, which name no stored file")
        if new.unstable:
            raise InputError(f"--to {new}: {new.unstable}")
        line = lineage(old)
        names = [scheme.name for scheme in line]
        if new.name in names:
            start, end = names.index(old.name), names.index(new.name)
            if self.recorded and self.recorded.name in names:
                start = max(start, names.index(self.recorded.name))
            line = line[: max(end, start if self.stated else 0) + 1]
        if self.recorded:
            line = line[line.index(old) :]
        if self._target.stream is not None:  # releases that spell events otherwise did not send it
            (form,) = self._target.entries.forms
            line = [s for s in line if s == old or form.allows(*self._viewed([s]))]
        line = self._viewed([*(new if s == new else s for s in line), *([new] * (new not in line))])
        stated, new = self._viewed([old, new])
        return Choice(line, stated if self.stated else None, new, fit.block_size)

    def _viewed(self, schemes: Sequence[Scheme]) -> list[Scheme]:
        viewed = map(self._target.view, schemes)
        return [shortened(scheme) if self._target.hints.short_keys else scheme for scheme in viewed]

    def _recorded_scheme(self) -> Scheme | None:
        if self._target.hints.scheme is None:
            return None
        try:
            return get_scheme(self._target.hints.scheme)
        except InputError as error:
            raise InputError(f"{self._target.path / 'manifest.json'}: {error}") from None

    def _parse(self, spec: str | None, flag: str, inherit: Scheme | None = None) -> Scheme | None:
        if spec is None:
            return None
        try:
            scheme = get_scheme(spec, inherit=inherit, kind=self._target.hints.key_kind)
        except InputError as error:
            raise InputError(f"{flag}: {error}") from None
        engines = self._target.hints.engines
        if engines and scheme.engine not in engines and len(self._target.entries):
            raise InputError(
                f"{flag} {scheme.name} is for {scheme.engine}, and {self._target.path} was "
                f"written by {' or '.join(engines)}"
            )
        return scheme

    def _block_size(self) -> int | None:
        given, recorded = self._options.block_size, self._target.hints.block_size
        if given and recorded and given != recorded:
            raise InputError(f"--block-size is {given}, and {self._target.path} says {recorded}")
        return given or recorded
