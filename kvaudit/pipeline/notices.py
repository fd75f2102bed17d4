"""Says what the evidence lacks, and which option would make up for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from kvaudit.audit.labels import NOUNS, listing
from kvaudit.core import kernel
from kvaudit.core.entries import Status
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Notice
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import FIELDS, Scope
from kvaudit.engines.catalog import generations_in, scheme_label
from kvaudit.evidence.requests import model_doubts, model_notes
from kvaudit.pipeline.audit import Audit, EvidenceSummary, Explanation
from kvaudit.pipeline.detect import Detector
from kvaudit.pipeline.open import Inputs

_LARGE_SCAN_BLOCKS = 250_000


def older_writer(shown: Scheme, stated: Scheme) -> Notice:
    text = (
        f"Some entries have keys of {_named(shown)}, which is older than {_named(stated)}. "
        f"Pass --from {shown}. If that release never wrote to this cache, a gateway may be "
        "dropping a salt or an adapter from requests."
    )
    return Notice("older-writer", text, is_doubt=True)


def may_be_older(old: Scheme, older: Scheme, changed: int) -> Notice:
    text = (
        f"The stored keys match {_named(old)}, but some also match the older {_named(older)}. "
        f"If that release ever wrote to this cache, the status of {changed:,} of the entries "
        "changes. Pass --from with the oldest release that wrote to it."
    )
    return Notice("older-writer", text, is_doubt=True)


def index_fits_nothing(scheme: Scheme) -> Notice:
    text = (
        f"No key in the snapshot's index matches what {_named(scheme)} computes for its tokens. "
        "Check the scheme, its options and the block size in manifest.json."
    )
    return Notice("no-scheme", text, is_doubt=True)


def _named(scheme: Scheme | None) -> str:
    return scheme_label(str(scheme))


def on_logs(inputs: Inputs, evidence: EvidenceSummary) -> Iterator[Notice]:
    for tally in (evidence.tally, evidence.prompt_tally):
        yield from (Notice("log", doubt, is_doubt=True) for doubt in tally.doubts())
    yield from (Notice("log", note) for note in evidence.tally.notes())
    texts = evidence.tally.text, evidence.prompt_tally.text
    yield from (Notice("log", doubt, is_doubt=True) for doubt in model_doubts(texts))
    if inputs.tokenizer:
        notes = *model_notes(texts[0], inputs.tokenizer), *evidence.key_order.notes
        yield from (Notice("log", note) for note in notes)


def slow_path(blocks: int) -> Iterator[Notice]:
    if blocks >= _LARGE_SCAN_BLOCKS and not kernel.IN_USE:
        yield Notice(
            "slow-path",
            f"This ran in plain Python, because {kernel.WHY_NOT}. The extension is several times "
            "faster. To build it, install kvaudit with a C compiler and OpenSSL's headers.",
        )


def text_caveat(evidence: EvidenceSummary) -> str:
    """Why a log of request bodies may leave entries unexplained. Empty for a log of tokens."""
    return (
        " The tokenizer or the chat template may differ from the server's: check --tokenizer and "
        "--chat-template. Request bodies also lack the output tokens, so blocks that hold "
        "output stay unknown."
    ) * bool(evidence.tally.text.rendered or evidence.prompt_tally.text.rendered)


def on_streams(inputs: Inputs, evidence: EvidenceSummary) -> Iterator[Notice]:
    """Lost events are a doubt if there is no request log, or if the stream is the target."""
    for stream in inputs.streams:
        is_doubt = not evidence.requests or stream is inputs.target.stream
        yield from (Notice("events", gap, is_doubt) for gap in stream.gaps)
        yield from (Notice("events", note) for note in stream.notes)


def older_sender(inputs: Inputs, line: Sequence[Scheme], old: Scheme) -> Iterator[Notice]:
    """Doubts for events in the format of a release before the scheme that the entries match."""
    for stream in inputs.streams:
        releases = stream.senders.get(old.engine)
        names = generations_in(old.engine, old.kind, releases) if releases else []
        had = [scheme for scheme in line if scheme.name in names]
        if had and line.index(had[-1]) < line.index(old):
            text = (
                f"{stream.records.file} was sent by a release that stores keys of "
                f"{_named(had[-1])}. If it wrote to this cache, pass --from {had[-1]}."
            )
            yield Notice("older-writer", text, is_doubt=True)


def event_limits(audit: Audit, explanation: Explanation) -> Iterator[Notice]:
    """What events cannot show, and a request log would."""
    if audit.inputs.records:  # an engine's own log hides fields too, and has its own doubts
        yield from _hidden_fields(explanation, has_log=audit.evidence.requests > 0)
    trial = explanation.trials[explanation.old]
    if audit.inputs.streams and not audit.evidence.requests and trial.can_merge():
        yield Notice(
            "silent-hits",
            "Events do not report cache hits. A request that hit another namespace's blocks and "
            "stored none of its own shows up only in a request log (--requests).",
        )


def _hidden_fields(explanation: Explanation, *, has_log: bool) -> Iterator[Notice]:
    """An entry that looks sound in the events may be shared through a field that they omit."""
    blocks, judgement = explanation.facts.blocks, explanation.judgement
    scope = blocks.scope[judgement.block[judgement.status == Status.SOUND]]
    scope = scope[blocks.scopes.partial[scope]]
    if not len(scope):
        return
    scopes = [blocks.scopes.values[number] for number in np.unique(scope).tolist()]
    hidden = [name for name in FIELDS if any(name in each.unknown for each in scopes)]
    hidden = [name for name in hidden if name in explanation.old.fields] or hidden
    remedy = "--adapter-path NAME=PATH, or " if hidden == ["lora_path"] else ""
    requests = "their requests" if has_log else "the request log"
    yield Notice(
        "hidden-fields",
        f"Entries known only from events: {len(scope):,}. Events do not show their "
        f"{listing(NOUNS[name] for name in hidden)}, so a migration drops them. "
        f"Pass {remedy}{requests} with --requests.",
        is_doubt=any(map(_hides_an_owner, scopes)),
    )


def _hides_an_owner(scope: Scope) -> bool:
    return "salt" in scope.unknown or scope.unknown >= {"lora_id", "lora_name"}


def unhashable_requests(explanation: Explanation, inputs: Inputs) -> Iterator[Notice]:
    """A request that cannot be hashed has no keys, so its collisions would go unseen."""
    recorded = {records.file for records in inputs.records}
    doubted = set()
    for (scheme, missing), refusal in explanation.facts.blocks.refusals.items():
        # The engine had the field that the record lacks, and its value may have collided.
        trial = explanation.trials.get(scheme)
        may_have_collided = missing is not None and trial is not None and trial.can_merge()
        if not (may_have_collided or scheme in (explanation.old, explanation.new)):
            continue
        is_moved = explanation.moved is not None and scheme == explanation.new != explanation.old
        if is_moved and (explanation.moved, missing) not in explanation.facts.blocks.refusals:
            continue  # --new-adapter-path has supplied the field
        cause = f"{refusal.location}: {refusal.reason}"
        is_logged = not (refusal.location and refusal.location.file in recorded)
        if scheme == explanation.old and missing is None and is_logged:
            raise InputError(f"{cause}, so {scheme_label(scheme.name)} cannot hash it")
        if (missing, refusal.count) in doubted:
            continue
        is_doubt = may_have_collided or scheme == explanation.old
        doubted |= {(missing, refusal.count)} if is_doubt else set()
        advice = " Pass --adapter-path NAME=PATH." if missing == "lora_path" else ""
        what = "Requests" if is_logged else "Recorded prefixes"
        text = (
            f"{what} that {scheme_label(scheme.name)} cannot hash: {refusal.count:,}. "
            f"See {cause}.{advice}"
        )
        yield Notice("unhashable", text, is_doubt)


def why_nothing_fits(audit: Audit, detector: Detector) -> str:
    inputs, evidence = audit.inputs, audit.evidence
    presumed, stated = audit.presumed, detector.stated
    if not audit.has_history and not inputs.records:
        return (
            "kvaudit needs a request log to tell which tenant and adapter wrote each entry. "
            "Pass it with --requests."
        )
    if detector.contradicts_manifest():
        return (
            f"The manifest says that {_named(detector.recorded)} wrote this snapshot, and --from "
            f"can only name that scheme or an older one, not {_named(stated)}. "
            f"Pass --from {detector.recorded}, or leave --from out."
        )
    if stated and stated.unstable:
        return _cannot_recompute(stated)
    if (stated or detector.block_size) and (fit := detector.best_known_fit(None)):
        return (
            f"No stored key matches these options. The keys match {_named(fit.scheme)}: "
            f"pass --from {fit.scheme} --block-size {fit.block_size}."
        )
    if presumed:
        return _cannot_recompute(presumed.old)
    scopes = (scope for records in inputs.records for scope in records.scopes)
    hides = not evidence.requests and any(scope.unknown for scope in scopes)
    return (
        "No stored key matches this evidence under any known scheme."
        + text_caveat(evidence)
        + " Events do not show every field of a key: pass the request log with --requests." * hides
        + " If the engine ran with PYTHONHASHSEED, another hash algorithm or speculative decoding, "
        "pass --from SCHEME:seed=...,algo=...,lookahead=... and --block-size. If it drew its root "
        "hash at random, its keys cannot be recomputed."
    )


def _cannot_recompute(scheme: Scheme) -> str:
    return (
        f"kvaudit cannot recompute the keys of {_named(scheme)}: {scheme.unstable}. "
        f"A scheme's options go in --from, as in --from {scheme.name}:OPTION=VALUE."
    )
