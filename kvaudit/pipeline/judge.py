"""One pass over a cache and its evidence: the facts, the schemes, and each entry's status."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kvaudit.audit.claims import owners
from kvaudit.audit.detection import fit_miskeyed, generations_shown
from kvaudit.audit.hashing import Hasher
from kvaudit.audit.keys import number_entries
from kvaudit.audit.statuses import Facts, judge, judge_unexplained
from kvaudit.core.columns import NONE, Ids
from kvaudit.core.entries import Codes
from kvaudit.core.findings import Notice
from kvaudit.core.numbering import PRINT_WORDS, Numbering
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import lineage
from kvaudit.migration.unfinished import standing_of
from kvaudit.pipeline import notices as shortcomings
from kvaudit.pipeline.detect import Choice, Chooser
from kvaudit.pipeline.evidence import Evidence, Logs
from kvaudit.pipeline.explanation import Explanation, Proof
from kvaudit.pipeline.notices import (
    Remark,
    check_engine,
    check_new_paths,
    engine_remarks,
    front_hasher,
    model_remarks,
    unused_paths,
)
from kvaudit.pipeline.open import readings
from kvaudit.pipeline.options import Options
from kvaudit.pipeline.workers import Workers
from kvaudit.schemes.views import MovedAdapters
from kvaudit.stores.target import Depth, Target


@dataclass(repr=False, eq=False)
class Survey:
    target: Target
    evidence: Evidence
    status: Codes = field(init=False)
    explanation: Explanation | None = None
    """None if no scheme fits."""
    presumed: Explanation | None = None
    """Where the generation is known and its root is not: it shows who meets whom, and no more."""
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why the cache cannot be called clean, or be migrated."""
    unfinished_key: Ids = field(init=False)
    """The key of each of the target's unfinished writes."""
    proof: Proof | None = None
    """With `--model`."""

    def remark(self, remarks: Iterable[Remark]) -> None:
        for text, is_doubt in remarks:
            (self.doubts if is_doubt else self.notes).append(text)


def survey(path: Path, options: Options, depth: Depth, *, name_entries: bool) -> Survey:
    """With `name_entries`, the new keys are kept whole, at 32 bytes a block."""
    check_engine(options.engine)
    logs, unexplained = Logs(options), []
    before = standing_of(path)
    with Workers(options.jobs, options.executor, options.scheduler) as workers, before.blamed():
        workers.expect(logs.requests.size)
        for target in readings(path, options):
            target = target.with_pages_read(depth)
            doubts, notes = standing_of(path, target.nested)  # a run may have begun meanwhile
            first = [
                Notice("half-migrated", text, True)
                for text in dict.fromkeys(before.doubts + doubts)
            ]
            first += [Notice("quarantine", text) for text in notes]
            target = replace(target, notices=(*first, *target.notices))
            found = _survey(target, Evidence(target, options, logs, workers), options, name_entries)
            if found.explanation:
                return found
            unexplained.append(found)
    return unexplained[0]


def _survey(target: Target, evidence: Evidence, options: Options, name_entries: bool) -> Survey:
    found = Survey(target, evidence)
    found.remark(Remark(each.text, each.is_doubt) for each in target.notices)
    keys, key = _stored_keys(target, evidence)
    found.unfinished_key = number_entries(target.unfinished, keys) if target.unfinished else key[:0]
    stored = len(keys)
    chooser = Chooser(target, options, evidence, keys)
    found.notes += [f"{s.warning}." for s in (chooser.stated, chooser.asked) if s and s.warning]
    if choice := chooser.choose():
        paths = options.new_adapter_paths
        moved = MovedAdapters(choice.new, paths) if paths else None
        hasher = Hasher(
            [*choice.line, moved] if moved else choice.line,
            choice.block_size,
            (moved or choice.new) if name_entries else None,
            front_hasher(options.engine, choice.new, choice.block_size),
        )
        stated = [*choice.since(choice.stated), choice.new] if choice.stated else []
        facts = evidence.facts(hasher, keys, key, _index_schemes(chooser, choice), stated)
        check_new_paths(paths, facts.blocks.scopes.values)
        _mark_cut_files(target, choice, facts)
        found.explanation = _explain(found, choice, facts, moved)
    elif choice := chooser.presume():
        facts = evidence.facts(Hasher(choice.line, choice.block_size), keys, key, choice.line)
        judgement = judge(facts, choice.line)
        old, size = choice.line[0], choice.block_size
        found.presumed = Explanation(old, choice.new, choice.line, size, facts, judgement)
    else:
        evidence.read_through()

    found.remark(shortcomings.log_remarks(evidence))
    found.remark(shortcomings.stream_remarks(evidence, is_target=target.stream is not None))
    if options.model is None:  # with a model, --adapter-path also says where the weights are
        found.remark(unused_paths(options.adapter_paths, evidence.logged))
    if found.explanation:
        found.status = found.explanation.judgement.status
        found.remark(model_remarks(found.explanation))
        found.remark(engine_remarks(found.explanation, options.engine))
        found.remark(shortcomings.refused_requests(found.explanation, evidence))
        return found
    keys = keys.first(stored)
    found.status = judge_unexplained(target.entries, key, evidence.keyed_streams(keys), len(keys))
    if len(target.entries):
        chooser = Chooser(target, options, evidence, keys)
        found.doubts.append(shortcomings.why_nothing_fits(chooser, evidence, found.presumed))
    return found


def _stored_keys(target: Target, evidence: Evidence) -> tuple[Numbering, Ids]:
    """Every key that the target is known to have held, and the number of each entry's."""
    keys = Numbering(PRINT_WORDS if evidence.streams else 2)
    keys.reserve(len(target.entries) * 21 // 10)  # an old key and a new one each, and some evicted
    key = number_entries(target.entries, keys)
    if target.stream is not None:
        keys.number_keys(target.stream.records.keys)
    return keys, key


def _mark_cut_files(target: Target, choice: Choice, facts: Facts) -> None:
    """A short file is damaged once a full block is known to claim it."""
    if target.short is not None and not any(scheme.short_blocks for scheme in choice.line):
        claimed = owners(facts.blocks, choice.line)[facts.key] != NONE
        target.entries.damaged[target.short & claimed] = True


def _index_schemes(chooser: Chooser, choice: Choice) -> list[Scheme]:
    """From the stated scheme to the one in the manifest."""
    if chooser.recorded is None or choice.stated is None:
        return []
    line = choice.since(choice.stated)
    names = [scheme.name for scheme in line]
    return line[: names.index(chooser.recorded.name) + 1]


def _explain(
    found: Survey, choice: Choice, facts: Facts, moved: MovedAdapters | None
) -> Explanation | None:
    evicted = facts.streams[0].key if found.target.stream is not None else facts.key[:0]
    shown = generations_shown(facts, choice.line, evicted)
    if choice.stated and (facts.index is not None or not len(facts.entries)):
        old = choice.stated
    elif shown.oldest is None:
        return None
    else:
        old = choice.stated or shown.oldest
        if shown.oldest not in choice.since(old):
            found.remark([shortcomings.older_writer(shown.oldest, old)])
    if facts.index is not None:
        # An index is hashed from its stated scheme on, so only a failed line can show an older one.
        line = lineage(old)
        if fit := fit_miskeyed(facts.index, line[: line.index(old)][::-1], choice.block_size):
            found.remark([shortcomings.older_writer(fit.scheme, old)])
        elif len(facts.entries) > 1 and facts.index.miskeyed[facts.index.observed.whole].all():
            found.doubts.append(
                f"No line of the index hashes to its key under {old}. Check the manifest's scheme, "
                "with its options, and its block size."
            )
    generations = list(dict.fromkeys([*choice.since(old), choice.new]))
    judgement = judge(facts, generations)

    older = [scheme for scheme in shown.fitting if scheme not in generations]
    # A store outlives its writers. A pool ends with the one process that filled it.
    if older and not (choice.stated or found.target.stream is not None):
        changed = np.count_nonzero(judge(facts, choice.since(older[0])).status != judgement.status)
        if changed:
            found.remark(shortcomings.older_sender(found.evidence, choice.line, old))
            found.doubts.append(
                f"The entries fit {old}, but the older {older[0]} gives some of them the same "
                f"names. If it ever wrote here, {changed:,} have another status. Pass --from with "
                "the oldest release that wrote here."
            )
    return Explanation(old, choice.new, generations, choice.block_size, facts, judgement, moved)
