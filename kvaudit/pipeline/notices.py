"""Says what the evidence lacks, and which option would make up for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvaudit.audit.blocks import distinct_pairs
from kvaudit.audit.engine_pool import POOL_BLOCK_SIZE, pool_hasher
from kvaudit.audit.hashing import Hasher
from kvaudit.audit.keys import marked
from kvaudit.audit.labels import NOUNS, Labels, listing
from kvaudit.audit.outside_the_hash import producer_conflict
from kvaudit.audit.trials import Trial
from kvaudit.core.entries import Status
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import FIELDS, Scope, Value
from kvaudit.engines.catalog import generations_in, get_scheme, lineage
from kvaudit.evidence.requests import model_doubts, model_notes
from kvaudit.pipeline.detect import Chooser
from kvaudit.pipeline.evidence import Evidence
from kvaudit.pipeline.explanation import Explanation


class Remark(NamedTuple):
    text: str
    is_doubt: bool
    """Whether it keeps the cache from being called clean, or migrated."""


def older_writer(shown: Scheme, stated: Scheme) -> Remark:
    text = f"Some entries were written under {shown}, which is older than {stated}. "
    dropped = "If that release never wrote here, a gateway may have dropped a salt or an adapter."
    return Remark(f"{text}Pass --from {shown}. {dropped}", is_doubt=True)


def log_remarks(evidence: Evidence) -> Iterator[Remark]:
    for tally in (evidence.tally, evidence.prompt_tally):
        yield from (Remark(doubt, is_doubt=True) for doubt in tally.doubts())
    yield from (Remark(note, is_doubt=False) for note in evidence.tally.notes())
    if evidence.tokenizer:
        texts = evidence.tally.text, evidence.prompt_tally.text
        yield from (Remark(doubt, is_doubt=True) for doubt in model_doubts(texts))
        notes = *model_notes(texts[0], evidence.tokenizer.name), *evidence.key_order.notes
        yield from (Remark(note, is_doubt=False) for note in notes)


def text_caveat(evidence: Evidence) -> str:
    """To follow a sentence on entries that are not explained."""
    return (
        " The tokenizer or the chat template may differ from the server's: check --tokenizer and "
        "--chat-template. A request body holds no output tokens, so it does not explain the "
        "blocks that decoding filled."
    ) * bool(evidence.tally.text.rendered or evidence.prompt_tally.text.rendered)


def stream_remarks(evidence: Evidence, *, is_target: bool) -> Iterator[Remark]:
    """A log makes up for lost events, except in the stream that says which entries there are."""
    for number, stream in enumerate(evidence.streams):
        is_doubt = not evidence.requests or (is_target and number == 0)
        yield from (Remark(gap, is_doubt) for gap in stream.gaps)
        yield from (Remark(note, is_doubt=False) for note in stream.notes)


def older_sender(evidence: Evidence, line: Sequence[Scheme], old: Scheme) -> Iterator[Remark]:
    """Events whose spelling dates them before the generation that the entries fit."""
    for stream in evidence.streams:
        releases = stream.senders.get(old.engine)
        names = generations_in(old.engine, old.kind, releases) if releases else []
        had = [scheme for scheme in line if scheme.name in names]
        if had and line.index(had[-1]) < line.index(old):
            text = f"{stream.records.file} is from a release that stored under {had[-1]}. "
            yield Remark(f"{text}If that wrote here, pass --from {had[-1]}.", is_doubt=True)


def event_limits(explanation: Explanation, evidence: Evidence) -> Iterator[Remark]:
    """What keeps events from vouching for an entry."""
    yield from _hidden_fields(explanation, has_log=evidence.requests > 0)
    trial = explanation.trials[explanation.old]
    if evidence.streams and not evidence.requests and trial.can_merge():
        yield Remark(
            "Events do not announce hits, so a request that was served another's blocks, and "
            "stored none on top, shows only in a request log.",
            is_doubt=False,
        )


def _hidden_fields(explanation: Explanation, *, has_log: bool) -> Iterator[Remark]:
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
    yield Remark(
        f"Entries that only events explain: {len(scope):,}. Events do not show their "
        f"{listing(NOUNS[name] for name in hidden)}, so they are never carried. "
        f"Pass {remedy}{requests} with --requests.",
        is_doubt=any(map(_hides_an_owner, scopes)),
    )


def _hides_an_owner(scope: Scope) -> bool:
    return "salt" in scope.unknown or scope.unknown >= {"lora_id", "lora_name"}


def refused_requests(explanation: Explanation, evidence: Evidence) -> Iterator[Remark]:
    """A request that cannot be hashed claims nothing, so it may hide a collision."""
    recorded = {records.file for records in evidence.records}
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
        yield Remark(text, is_doubt)


def why_nothing_fits(chooser: Chooser, evidence: Evidence, presumed: Explanation | None) -> str:
    stated = chooser.stated
    if not evidence.has_history and not evidence.records:
        return (
            "A stored key says nothing of its owner, and there is no evidence. "
            "Pass the request log with --requests."
        )
    if chooser.contradicts_manifest():
        return (
            f"The manifest says that {chooser.recorded} wrote here, and {stated} is not an older "
            f"generation of it. Pass --from {chooser.recorded}, or leave --from out."
        )
    if stated and stated.unstable:
        return f"{stated}: {stated.unstable}. Give that in --from."
    if (stated or chooser.block_size) and (fit := chooser.detect(None)):
        return (
            "The options given explain no entry, and others do: "
            f"pass --from {fit.scheme} --block-size {fit.block_size}."
        )
    if presumed:
        return f"The events are of {presumed.old}: {presumed.old.unstable}. Give that in --from."
    scopes = (scope for records in evidence.records for scope in records.scopes)
    hides = not evidence.requests and any(scope.unknown for scope in scopes)
    return (
        "No known scheme explains any entry from this evidence."
        + text_caveat(evidence)
        + " Events do not show every field of a key: pass the request log with --requests." * hides
        + " If the engine ran with PYTHONHASHSEED, another algorithm or a drafter's lookahead, "
        "pass --from SCHEME:seed=...,algo=...,lookahead=... and --block-size; with a random root, "
        "the keys cannot be recomputed."
    )


_SETTLE_MODELS = (
    "Pass --adapter-path NAME=PATH for each name that is an adapter. If the others are different "
    "models, audit each model's store with its own requests. If they are all one model, pass "
    "--field model=-."
)


def check_new_paths(new_paths: Mapping[str, str], scopes: Iterable[Scope]) -> None:
    """Refuses a name that is mistyped, or that stood for several adapters."""
    adapters = defaultdict(set)
    for adapter in filter(None, (scope.namespace.adapter for scope in scopes)):
        adapters[adapter.name].add(adapter)
    for name in new_paths:
        if name not in adapters:
            raise InputError(f"--new-adapter-path {name}: no request has an adapter of that name")
        paths = {each.path for each in adapters[name]} - {None}
        count, kind = (len(paths), "paths") if paths else (len(adapters[name]), "ids")
        if count > 1:
            raise InputError(
                f"--new-adapter-path {name}: the evidence shows this name with {count} {kind}, so "
                "it may have stood for several adapters. Remove its pages with "
                f"`kvaudit invalidate --adapter {name}`, and leave this option out"
            )


def unused_paths(given: Mapping[str, str], scopes: Iterable[Scope]) -> Iterator[Remark]:
    """`--adapter-path` only fills in what a log lacks."""
    logged: dict[str, Value] = {}
    for scope in scopes:
        name, path = str(scope.get("lora_name")), scope.shown("lora_path")
        if name in given and path not in (None, given[name]):
            logged.setdefault(name, path or "")
    for name, path in logged.items():
        yield Remark(
            f"The log gives adapter {name} the path {path}, so its keys were computed from that "
            f"and not from --adapter-path. If the new release loads it from {given[name]}, "
            f"migrate with --new-adapter-path {name}={given[name]}.",
            is_doubt=False,
        )


def model_remarks(explanation: Explanation) -> Iterator[Remark]:
    """A `model` that is not the base model's name may be an adapter, or another model."""
    facts, blocks = explanation.facts, explanation.facts.blocks
    models = sorted({each.model for each in blocks.producers if each.model})
    if not models:
        return
    names = listing(map(repr, models))
    entries, places = producer_conflict(facts, explanation.generations, "model")
    if entries:
        text = (
            f"Requests that differ in model ({names}) get one key, as at "
            f"{listing(map(str, places), most=3)}. Entries affected: {entries:,}."
        )
        yield Remark(f"{text} {_SETTLE_MODELS}", is_doubt=True)
        return
    scopes = blocks.scopes.values
    base = {
        blocks.producers[producer].model
        for scope, producer in distinct_pairs(blocks.scope, blocks.producer())[0]
        if scopes[scope].namespace.adapter is None
    }
    taken_for_base = sorted(filter(None, base))
    adapters = {scope.get("lora_name") for scope in scopes}
    if both := [name for name in taken_for_base if name in adapters]:
        text = f"{both[0]!r} is an adapter on some lines of the log, and only a model on others."
        yield Remark(f"{text} {_SETTLE_MODELS}", is_doubt=True)
    elif len(taken_for_base) > 1:
        salts = {scope.get("salt") for scope in scopes}
        matters = any(_would_collide(explanation, name, salts) for name in taken_for_base)
        text = f"The log names several models ({names}), and all were taken for the base model."
        risk = " An adapter among them would share keys with other requests." * matters
        yield Remark(f"{text}{risk} {_SETTLE_MODELS}", is_doubt=matters)


def _would_collide(explanation: Explanation, name: str, salts: Collection[Value | None]) -> bool:
    """Whether an adapter of that name would get the keys of the base model, or of a tenant."""
    adapter = Scope.of({"lora_name": name, "lora_path": name})
    spellings = adapter, Scope((*adapter.fields, ("lora_id", 1)))
    others = [Scope(), *([Scope.of({"salt": name})] if name in salts else [])]
    trials = explanation.trials.values()
    return any(t.meet(ours, theirs) for t in trials for ours in spellings for theirs in others)


NO_POOL = "none"

# Who meets whom does not depend on these, and every generation takes them.
_ANY_OPTIONS = "algo=sha256,seed=0"


def front_hasher(spec: str | None, store: Scheme, block_size: int) -> Hasher | None:
    """None if no prefix cache was in front of a store of that scheme."""
    generations = _generations(spec)
    return pool_hasher(generations, block_size) if store.behind and generations else None


def check_engine(spec: str | None) -> None:
    _generations(spec)


def _generations(spec: str | None) -> list[Scheme]:
    every = lineage(get_scheme(f"vllm-0.31:{_ANY_OPTIONS}"))
    if spec is None:
        return every
    label = spec.partition(":")[0].strip()
    if label.lower() == NO_POOL:
        return []
    if not label.startswith("vllm") or label == "vllm-example":
        raise InputError("--engine takes a release of vLLM, such as vllm@0.30, or none")
    try:
        return every[every.index(get_scheme(f"{label}:{_ANY_OPTIONS}")) :]
    except InputError as error:
        raise InputError(f"--engine: {error}") from None


def engine_remarks(explanation: Explanation, spec: str | None) -> Iterator[Remark]:
    pool = explanation.facts.blocks.pool
    if spec is not None and not explanation.old.behind:
        yield Remark("--engine has no effect here: it is for LMCache behind vLLM.", is_doubt=False)
    if pool is None:
        return
    if count := explanation.judgement.through_pool:
        text = (
            f"Entries that are tainted only through vLLM's own prefix cache: {count:,}. vLLM may "
            "have computed them from a block that another namespace had put there."
        )
        narrow = (
            " Every release of vLLM was assumed. To narrow this, pass the oldest that ran in front "
            "of this store, as in --engine vllm@0.31, or --engine none if its prefix cache was off."
        )
        yield Remark(text + narrow * (spec is None), is_doubt=False)
    if spec is None:
        return
    # The operator says that this release ran, so it hashed a field that the log lacks.
    oldest = _generations(spec)[0]
    for (scheme, field), refusal in pool.blocks.refusals.items():
        if scheme == oldest and field and Trial(scheme, POOL_BLOCK_SIZE).can_merge():
            yield Remark(
                f"{refusal.location} names an adapter and has no {field}. {scheme.name} keys its "
                f"prefix cache by the {NOUNS[field]}, so a collision there cannot be ruled out. "
                "Add that field to the log.",
                is_doubt=True,
            )


def still_served(explanation: Explanation, label: Labels) -> Iterator[str]:
    facts, new, status = explanation.facts, explanation.new, explanation.judgement.status
    if explanation.old == new:
        return
    blocks, new_keys = facts.blocks, facts.blocks.keys[new]
    unsafe = (status == Status.SHARED) | (status == Status.TAINTED)
    reached = unsafe & facts.entries.allowed_by(new) & marked(new_keys, blocks.key_count)[facts.key]
    if reached.any():
        rows = marked(facts.key[reached], blocks.key_count)[new_keys]
        scopes, counts = np.unique(blocks.scope[rows], return_counts=True)
        most_first = scopes[np.argsort(-counts, kind="stable")]
        readers = dict.fromkeys(label(blocks.scopes.values[scope]) for scope in most_first)
        yield (
            f"Upgrading alone does not clean this cache. Under {new.name}, "
            f"{np.count_nonzero(reached):,} of the unsafe entries are still served to "
            f"{listing(readers)}, whoever wrote them. A migration removes them."
        )
