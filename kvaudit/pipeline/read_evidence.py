"""Reads all of the evidence for the judge stage, and hashes it into the blocks that claim keys."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from kvaudit.audit.blocks import BlocksBuilder
from kvaudit.audit.dropped_fields import DropFinder, wanted_keys
from kvaudit.audit.exposures import Traffic
from kvaudit.audit.observed import match_keys, observe, with_logged_paths
from kvaudit.audit.outside_the_hash import Requirement
from kvaudit.audit.recorded import add_records
from kvaudit.audit.statuses import Facts, Stream, check_index
from kvaudit.core.columns import Ids
from kvaudit.core.entries import StoredKeys
from kvaudit.core.errors import InputError
from kvaudit.core.hasher import Hasher
from kvaudit.core.links import Links
from kvaudit.core.numbering import Numbering
from kvaudit.core.records import Records
from kvaudit.core.request import Location
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests import Tally, require_matches
from kvaudit.evidence.requests.record import FieldMap
from kvaudit.pipeline.audit import EvidenceSummary, Prompts
from kvaudit.pipeline.detect import Choice
from kvaudit.pipeline.open import Inputs
from kvaudit.pipeline.options import ScanOptions, names

_CHAINS_PER_BATCH = 256


def read_scopes(inputs: Inputs, options: ScanOptions) -> EvidenceSummary:
    """Reads the logs without hashing them, when no scheme fits. A broken log is still an error."""
    tally, prompt_tally = Tally(), Tally()
    logged: dict[Scope, Location | None] = {}
    required = list(map(Requirement, names(options.require)))
    for scope, location in inputs.log.scopes(tally):
        logged.setdefault(scope, location)
        for each in required:
            each.check([(scope, location)])
    deque(inputs.prompts.scopes(prompt_tally), maxlen=0)
    evidence = _summarise_evidence(inputs, options, tally, prompt_tally, logged)
    return replace(evidence, required=required)


def hash_evidence(
    inputs: Inputs, stored: StoredKeys, choice: Choice, hasher: Hasher, options: ScanOptions
) -> tuple[EvidenceSummary, Facts, Prompts]:
    builder, tally, prompt_tally = BlocksBuilder(hasher, stored.numbering), Tally(), Tally()
    traffic, required = Traffic(), list(map(Requirement, names(options.require)))
    unconfirmed = []
    for links in inputs.log.links(hasher, tally):
        traffic.add(links, added := builder.add(links))
        if links.unconfirmed is not None and links.unconfirmed.any():
            unconfirmed.append(added[np.repeat(links.unconfirmed, links.counts)])
        for each in required:
            each.check(zip((links.scopes[n] for n in links.scope), links.locations, strict=True))
    logged_rows = len(builder)
    prompts: list[tuple[Location | None, Ids]] = []
    for links in inputs.prompts.links(hasher, prompt_tally):
        prompts += zip(links.locations, links.by_request(builder.add(links)), strict=True)
    logged = builder.build()
    firsts = (next(iter(places), None) for places in logged.scopes.sightings)
    scopes = dict(zip(logged.scopes.values, firsts, strict=False))
    evidence = _summarise_evidence(inputs, options, tally, prompt_tally, scopes)
    evidence = replace(evidence, required=required, traffic=traffic)

    rows = [add_records(builder, records, logged) for records in inputs.records]
    builder.recorded = slice(len(logged), len(builder))
    as_sent, finder = builder.build(), DropFinder(builder)
    if not choice.has_random_root:
        # If --from says whether salts reach the store, there is no need to guess it.
        lost = inputs.lost_salts
        is_settled = lost is not None and lost.option in (options.from_scheme or "")
        wanted = partial(
            wanted_keys,
            stored,
            stated=choice.stated_generations,
            never_spelled=() if is_settled else inputs.target.hints.never_spelled,
        )
        if keys := wanted(logged, scopes):
            for links in inputs.log.stripped_links(hasher):
                finder.claim(links, keys, traffic)
            for links in inputs.prompts.stripped_links(hasher):
                prompts += finder.claim(links, keys)
        # An engine's events can show a salt that the store behind it never got.
        for stream in inputs.streams if choice.new.behind else ():
            if keys := wanted(as_sent, stream.records.scopes):
                for links in _stripped_chains(stream.records, hasher):
                    finder.claim(links, keys)

    blocks, index = builder.build(), None
    if inputs.target.index is not None:
        writers, size = choice.index_writers, choice.block_size
        index = check_index(evidence.observed[-1], rows[-1], stored.key, blocks, writers, size)
    keyed = keyed_streams(inputs, evidence, stored.numbering)
    streams = [replace(stream, row=row) for stream, row in zip(keyed, rows, strict=False)]
    facts = Facts(
        stored.entries,
        stored.key,
        blocks,
        streams,
        index,
        finder.found,
        as_sent,
        unconfirmed=unconfirmed,
    )
    return evidence, facts, Prompts(_by_location(prompts), slice(logged_rows, len(logged)))


def keyed_streams(inputs: Inputs, evidence: EvidenceSummary, keys: Numbering) -> list[Stream]:
    observed = evidence.observed[: len(inputs.streams)]
    return [Stream(each, match_keys(each.records, keys)) for each in observed]


def _stripped_chains(records: Records, hasher: Hasher) -> Iterator[Links]:
    chains = records.chains()
    while requests := list(islice(chains, _CHAINS_PER_BATCH)):
        yield hasher.stripped(requests)


def _by_location(chains: Iterable[tuple[Location | None, Ids]]) -> dict[Location | None, Ids]:
    found = defaultdict(list)
    for location, rows in chains:
        found[location].append(rows)
    return {location: np.concatenate(rows) for location, rows in found.items()}


def _summarise_evidence(
    inputs: Inputs,
    options: ScanOptions,
    tally: Tally,
    prompt_tally: Tally,
    logged: Mapping[Scope, Location | None],
) -> EvidenceSummary:
    require_matches(FieldMap.of(options.fields), [tally, prompt_tally])
    recorded = [scope for records in inputs.records for scope in records.scopes]
    _refuse_ambiguous_paths([*logged, *recorded], options.adapter_paths)
    streams = inputs.streams
    observed = [observe(with_logged_paths(each.records, logged), each.restated) for each in streams]
    observed += map(observe, inputs.records[len(streams) :])
    return EvidenceSummary(tally, prompt_tally, logged, observed, inputs.log.key_order(tally))


def _refuse_ambiguous_paths(scopes: Iterable[Scope], adapter_paths: Mapping[str, str]) -> None:
    adapters = {(scope.shown("lora_name"), scope.shown("lora_id")) for scope in scopes}
    ids = Counter(name for name, number in adapters if number is not None)
    for name in adapter_paths:
        if ids[name] > 1:
            raise InputError(
                f"--adapter-path {name}: the evidence has {ids[name]} ids for this name, so it may "
                "be several adapters. Add lora_path to each line of the log, and drop this option"
            )
