"""Stage 3: hashes the evidence, and gives every entry its status."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from kvaudit.audit import statuses
from kvaudit.audit.claims import owners
from kvaudit.audit.detection import Generations, fit_miskeyed, generations_shown
from kvaudit.audit.statuses import Facts, judge_unexplained
from kvaudit.core.columns import NONE, Mask
from kvaudit.core.findings import Notice
from kvaudit.core.hasher import Hasher
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import lineage
from kvaudit.pipeline import adapters, ledgers, notices
from kvaudit.pipeline.audit import Audit, EvidenceSummary, Explanation
from kvaudit.pipeline.detect import Choice, Detected, Detector
from kvaudit.pipeline.open import Inputs
from kvaudit.pipeline.options import ScanOptions
from kvaudit.pipeline.read_evidence import hash_evidence, keyed_streams, read_scopes
from kvaudit.schemes.views import MovedAdapters


def judge(
    detected: Detected, options: ScanOptions, new_adapter_paths: Mapping[str, str] | None = None
) -> Audit:
    ledgers.require_tokens(detected.inputs, options)
    audit = _judge(detected, options, new_adapter_paths)
    return replace(audit, notices=(*audit.notices, *ledgers.notices(audit)))


def _judge(
    detected: Detected, options: ScanOptions, new_adapter_paths: Mapping[str, str] | None
) -> Audit:
    inputs, stored, choice, _ = detected
    adapters.check_engine(options.engine)
    if choice is None:
        return _unexplained(detected, options, read_scopes(inputs, options))

    moved = MovedAdapters(choice.new, new_adapter_paths) if new_adapter_paths else None
    if (ledger := inputs.ledger) and moved:
        ledgers.refuse_moved_adapters(ledger, moved)
    hasher = Hasher(
        [*choice.line, moved] if moved else choice.line,
        choice.block_size,
        (moved or choice.new) if options.names_entries else None,
        adapters.front_hasher(options.engine, choice.new, choice.block_size),
        ledger.contents(choice.block_size) if ledger else None,
    )
    evidence, facts, prompts = hash_evidence(inputs, stored, choice, hasher, options)
    adapters.check_new_paths(new_adapter_paths or {}, facts.blocks.scopes.values)
    facts = _with_truncated_files(facts, inputs.target.short, choice)

    shown = generations_shown(facts, choice.line, stored.evicted)
    old = _oldest_writer(choice, facts, shown)
    if old is None:
        return _unexplained(detected, options, evidence)
    if not choice.has_random_root:
        stored.numbering.clear()  # no more keys are looked up, and this is half of the memory
    generations = list(dict.fromkeys([*choice.since(old), choice.new]))
    if ledger:
        facts = ledgers.with_unsettled(facts, ledger, generations, choice.block_size)
    judgement = statuses.judge(facts, generations)
    explanation = Explanation(
        old,
        choice.new,
        generations,
        choice.block_size,
        facts,
        judgement,
        prompts,
        hasher.contents,
        moved,
        ledger.trial if ledger else None,
    )
    if choice.has_random_root:
        return _unexplained(detected, options, evidence, explanation)
    found = (
        *inputs.target.notices,
        *detected.notices,
        *_older_writers(inputs, choice, explanation, shown),
        *_evidence_notices(inputs, evidence, options),
        *adapters.model_notices(explanation),
        *adapters.engine_notices(explanation, options.engine),
        *notices.unhashable_requests(explanation, inputs),
        *notices.slow_path(len(facts.blocks)),
    )
    return Audit(inputs, evidence, judgement.status, stored.unfinished, found, explanation)


def _unexplained(
    detected: Detected,
    options: ScanOptions,
    evidence: EvidenceSummary,
    presumed: Explanation | None = None,
) -> Audit:
    """Without a scheme, events can still show that an entry is shared or tainted."""
    inputs, stored = detected.inputs, detected.stored
    keys = stored.numbering.first(stored.held)
    streams = keyed_streams(inputs, evidence, keys)
    status = judge_unexplained(stored.entries, stored.key, streams, stored.held)
    found = *inputs.target.notices, *detected.notices, *_evidence_notices(inputs, evidence, options)
    audit = Audit(inputs, evidence, status, stored.unfinished, found, presumed=presumed)
    if not len(status):
        return audit
    why = notices.why_nothing_fits(audit, Detector(inputs, options, keys))
    return replace(audit, notices=(*found, Notice("no-scheme", why, is_doubt=True)))


def _evidence_notices(
    inputs: Inputs, evidence: EvidenceSummary, options: ScanOptions
) -> Iterator[Notice]:
    yield from notices.on_logs(inputs, evidence)
    yield from notices.on_streams(inputs, evidence)
    if options.require and not evidence.requests:
        text = "--require had no request to check. Pass a log or a ledger with --requests."
        yield Notice("require", text, is_doubt=True)
    if not options.uses_model:  # with a model, --adapter-path also says where the weights are
        yield from adapters.unused_paths(options.adapter_paths, evidence.logged)


def _with_truncated_files(facts: Facts, short: Mask | None, choice: Choice) -> Facts:
    """Marks a short file as damaged if its key belongs to a full block."""
    if short is None or any(scheme.short_blocks for scheme in choice.line):
        return facts
    claimed = owners(facts.blocks, choice.line)[facts.key] != NONE
    return replace(facts, entries=facts.entries.also_damaged(short & claimed))


def _oldest_writer(choice: Choice, facts: Facts, shown: Generations) -> Scheme | None:
    """The oldest generation that wrote the cache. None if no generation matches a stored key."""
    if choice.has_random_root:
        return choice.line[0]
    if choice.stated and (facts.index is not None or not len(facts.entries)):
        return choice.stated
    return shown.oldest and (choice.stated or shown.oldest)


def _older_writers(
    inputs: Inputs, choice: Choice, explanation: Explanation, shown: Generations
) -> Iterator[Notice]:
    """Doubts for each sign that a generation before the old scheme also wrote the cache."""
    old, facts = explanation.old, explanation.facts
    if facts.index is not None:
        # Older schemes were not hashed for an index, so try them on the lines that did not match.
        line = lineage(old)
        if fit := fit_miskeyed(facts.index, line[: line.index(old)][::-1], choice.block_size):
            yield notices.older_writer(fit.scheme, old)
        elif len(facts.entries) > 1 and facts.index.miskeyed[facts.index.observed.whole].all():
            yield notices.index_fits_nothing(old)
    elif shown.oldest and shown.oldest not in choice.since(old):
        yield notices.older_writer(shown.oldest, old)
    older = [scheme for scheme in shown.fitting if scheme not in explanation.generations]
    # Several releases may have written a store, but only one sent an event stream.
    if older and not choice.stated and inputs.target.hints.one_writer is None:
        status = statuses.judge(facts, choice.since(older[0])).status
        if changed := int(np.count_nonzero(status != explanation.judgement.status)):
            yield from notices.older_sender(inputs, choice.line, old)
            yield notices.may_be_older(old, older[0], changed)
