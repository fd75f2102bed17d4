"""Says what the evidence lacks, and which option would make up for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from kvaudit.audit.labels import NOUNS, listing
from kvaudit.core.entries import Status
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Notice
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import FIELDS, Scope
from kvaudit.engines.catalog import generations_in
from kvaudit.evidence.requests import model_doubts, model_notes
from kvaudit.pipeline.audit import Audit, Explanation, Reading
from kvaudit.pipeline.detect import Detector
from kvaudit.pipeline.open import Inputs


def older_writer(shown: Scheme, stated: Scheme) -> Notice:
    text = f"Some entries were written under {shown}, which is older than {stated}. "
    dropped = "If that release never wrote here, a gateway may have dropped a salt or an adapter."
    return Notice("older-writer", f"{text}Pass --from {shown}. {dropped}", is_doubt=True)


def may_be_older(old: Scheme, older: Scheme, changed: int) -> Notice:
    text = (
        f"The entries fit {old}, but the older {older} gives some of them the same "
        f"names. If it ever wrote here, {changed:,} have another status. Pass --from with "
        "the oldest release that wrote here."
    )
    return Notice("older-writer", text, is_doubt=True)


def index_fits_nothing(scheme: Scheme) -> Notice:
    text = (
        f"No line of the index hashes to its key under {scheme}. Check the manifest's scheme, "
        "with its options, and its block size."
    )
    return Notice("no-scheme", text, is_doubt=True)


def on_logs(inputs: Inputs, reading: Reading) -> Iterator[Notice]:
    for tally in (reading.tally, reading.prompt_tally):
        yield from (Notice("log", doubt, is_doubt=True) for doubt in tally.doubts())
    yield from (Notice("log", note) for note in reading.tally.notes())
    if inputs.tokenizer:
        texts = reading.tally.text, reading.prompt_tally.text
        yield from (Notice("log", doubt, is_doubt=True) for doubt in model_doubts(texts))
        notes = *model_notes(texts[0], inputs.tokenizer), *reading.key_order.notes
        yield from (Notice("log", note) for note in notes)


def text_caveat(reading: Reading) -> str:
    """To follow a sentence on entries that are not explained."""
    return (
        " The tokenizer or the chat template may differ from the server's: check --tokenizer and "
        "--chat-template. A request body holds no output tokens, so it does not explain the "
        "blocks that decoding filled."
    ) * bool(reading.tally.text.rendered or reading.prompt_tally.text.rendered)


def on_streams(inputs: Inputs, reading: Reading) -> Iterator[Notice]:
    """A log makes up for lost events, except in the stream that says which entries there are."""
    for stream in inputs.streams:
        is_doubt = not reading.requests or stream is inputs.target.stream
        yield from (Notice("events", gap, is_doubt) for gap in stream.gaps)
        yield from (Notice("events", note) for note in stream.notes)


def older_sender(inputs: Inputs, line: Sequence[Scheme], old: Scheme) -> Iterator[Notice]:
    """Events whose spelling dates them before the generation that the entries fit."""
    for stream in inputs.streams:
        releases = stream.senders.get(old.engine)
        names = generations_in(old.engine, old.kind, releases) if releases else []
        had = [scheme for scheme in line if scheme.name in names]
        if had and line.index(had[-1]) < line.index(old):
            text = f"{stream.records.file} is from a release that stored under {had[-1]}. "
            yield Notice(
                "older-writer", f"{text}If that wrote here, pass --from {had[-1]}.", is_doubt=True
            )


def event_limits(audit: Audit, explanation: Explanation) -> Iterator[Notice]:
    """What keeps events from vouching for an entry."""
    yield from _hidden_fields(explanation, has_log=audit.reading.requests > 0)
    trial = explanation.trials[explanation.old]
    if audit.inputs.streams and not audit.reading.requests and trial.can_merge():
        yield Notice(
            "silent-hits",
            "Events do not announce hits, so a request that was served another's blocks, and "
            "stored none on top, shows only in a request log.",
        )


def _hidden_fields(explanation: Explanation, *, has_log: bool) -> Iterator[Notice]:
    """Sound entries that only events claim may be shared through a field that those hide."""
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
        f"Entries that only events explain: {len(scope):,}. Events do not show their "
        f"{listing(NOUNS[name] for name in hidden)}, so they are never carried. "
        f"Pass {remedy}{requests} with --requests.",
        is_doubt=any(map(_hides_an_owner, scopes)),
    )


def _hides_an_owner(scope: Scope) -> bool:
    return "salt" in scope.unknown or scope.unknown >= {"lora_id", "lora_name"}


def unhashable_requests(explanation: Explanation, inputs: Inputs) -> Iterator[Notice]:
    """A request that cannot be hashed claims nothing, so it may hide a collision."""
    recorded = {records.file for records in inputs.records}
    doubted = set()
    for (scheme, missing), refusal in explanation.facts.blocks.refusals.items():
        # The engine had the field that the record lacks, and its value may have met another's.
        trial = explanation.trials.get(scheme)
        may_have_met = missing is not None and trial is not None and trial.can_merge()
        if not (may_have_met or scheme in (explanation.old, explanation.new)):
            continue
        is_moved = explanation.moved is not None and scheme == explanation.new != explanation.old
        if is_moved and (explanation.moved, missing) not in explanation.facts.blocks.refusals:
            continue  # --new-adapter-path has supplied the field
        cause = f"{refusal.location}: {refusal.reason}"
        is_logged = not (refusal.location and refusal.location.file in recorded)
        if scheme == explanation.old and missing is None and is_logged:
            raise InputError(f"{cause} ({scheme.name})")
        if (missing, refusal.count) in doubted:
            continue
        is_doubt = may_have_met or scheme == explanation.old
        doubted |= {(missing, refusal.count)} if is_doubt else set()
        advice = " Pass --adapter-path NAME=PATH." if missing == "lora_path" else ""
        what = "Requests" if is_logged else "Recorded chains"
        text = f"{what} that {scheme.name} cannot hash: {refusal.count:,} ({cause}).{advice}"
        yield Notice("unhashable", text, is_doubt)


def why_nothing_fits(audit: Audit, detector: Detector) -> str:
    inputs, reading, presumed, stated = audit.inputs, audit.reading, audit.presumed, detector.stated
    if not audit.has_history and not inputs.records:
        return (
            "A stored key says nothing of its owner, and there is no evidence. "
            "Pass the request log with --requests."
        )
    if detector.contradicts_manifest():
        return (
            f"The manifest says that {detector.recorded} wrote here, and {stated} is not an older "
            f"generation of it. Pass --from {detector.recorded}, or leave --from out."
        )
    if stated and stated.unstable:
        return f"{stated}: {stated.unstable}. Give that in --from."
    if (stated or detector.block_size) and (fit := detector.best_known_fit(None)):
        return (
            "The options given explain no entry, and others do: "
            f"pass --from {fit.scheme} --block-size {fit.block_size}."
        )
    if presumed:
        return f"The events are of {presumed.old}: {presumed.old.unstable}. Give that in --from."
    scopes = (scope for records in inputs.records for scope in records.scopes)
    hides = not reading.requests and any(scope.unknown for scope in scopes)
    return (
        "No known scheme explains any entry from this evidence."
        + text_caveat(reading)
        + " Events do not show every field of a key: pass the request log with --requests." * hides
        + " If the engine ran with PYTHONHASHSEED, another algorithm or a drafter's lookahead, "
        "pass --from SCHEME:seed=...,algo=...,lookahead=... and --block-size; with a random root, "
        "the keys cannot be recomputed."
    )
