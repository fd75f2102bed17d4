"""Checks --adapter-path, --new-adapter-path, --engine and model names against the evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from kvaudit.audit.blocks import distinct_pairs
from kvaudit.audit.engine_pool import POOL_BLOCK_SIZE, pool_hasher
from kvaudit.audit.labels import NOUNS, listing
from kvaudit.audit.outside_the_hash import producer_conflict
from kvaudit.audit.trials import Trial
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Notice
from kvaudit.core.hasher import Hasher
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope, Value
from kvaudit.engines.catalog import generations_in_front, get_engine, scheme_label
from kvaudit.pipeline.audit import Explanation

NO_POOL = "none"

_SETTLE_MODELS = (
    "For each name that is an adapter, pass --adapter-path NAME=PATH. If the names are different "
    "models, audit each model's store with only its own requests. If they are aliases of one "
    "model, pass --field model=- to ignore them."
)


def check_new_paths(new_paths: Mapping[str, str], scopes: Iterable[Scope]) -> None:
    """Refuses a name that no request has, or that several adapters had."""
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
                f"--new-adapter-path {name}: the evidence has {count} {kind} for this name, so it "
                "may be several adapters. Remove its pages with "
                f"`kvaudit invalidate --adapter {name}`, and migrate without this option"
            )


def unused_paths(given: Mapping[str, str], scopes: Iterable[Scope]) -> Iterator[Notice]:
    """Notes each `--adapter-path` that was ignored because the log has another path."""
    logged: dict[str, Value] = {}
    for scope in scopes:
        name, path = str(scope.get("lora_name")), scope.shown("lora_path")
        if name in given and path not in (None, given[name]):
            logged.setdefault(name, path or "")
    for name, path in logged.items():
        yield Notice(
            "adapter-path",
            f"--adapter-path {name} was ignored, because the log already gives that adapter the "
            f"path {path}. If the new release loads it from {given[name]}, "
            f"migrate with --new-adapter-path {name}={given[name]}.",
        )


def model_notices(explanation: Explanation) -> Iterator[Notice]:
    """A `model` that is not the base model's name may be an adapter, or another model."""
    facts, blocks = explanation.facts, explanation.facts.blocks
    models = sorted({each.model for each in blocks.producers if each.model})
    if not models:
        return
    names = listing(map(repr, models))
    entries, places = producer_conflict(facts, explanation.generations, "model")
    if entries:
        text = (
            f"Requests that differ in model ({names}) get the same key: see "
            f"{listing(map(str, places), most=3)}. Entries affected: {entries:,}."
        )
        yield Notice("models", f"{text} {_SETTLE_MODELS}", is_doubt=True)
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
        text = f"The log has {both[0]!r} as an adapter on some lines, and as the model on others."
        yield Notice("models", f"{text} {_SETTLE_MODELS}", is_doubt=True)
    elif len(taken_for_base) > 1:
        salts = {scope.get("salt") for scope in scopes}
        matters = any(_would_collide(explanation, name, salts) for name in taken_for_base)
        text = f"The log names several models ({names}). kvaudit treated each as the base model."
        risk = " If one is an adapter, it shares keys with other requests." * matters
        yield Notice("models", f"{text}{risk} {_SETTLE_MODELS}", is_doubt=matters)


def _would_collide(explanation: Explanation, name: str, salts: Collection[Value | None]) -> bool:
    """Whether an adapter of that name would get the keys of the base model, or of a tenant."""
    adapter = Scope.of({"lora_name": name, "lora_path": name})
    spellings = adapter, Scope((*adapter.fields, ("lora_id", 1)))
    others = [Scope(), *([Scope.of({"salt": name})] if name in salts else [])]
    trials = explanation.trials.values()
    return any(
        t.share_a_key(ours, theirs) for t in trials for ours in spellings for theirs in others
    )


def front_hasher(spec: str | None, store: Scheme, block_size: int) -> Hasher | None:
    """Hashes for the prefix cache in front of the store. None if there is none."""
    generations = _generations(store.engine, spec) if store.behind else []
    return pool_hasher(generations, block_size) if generations else None


def front_title(store: Scheme) -> str:
    """The engine in front of the store, as messages name it."""
    return get_engine(store.behind).title if store.behind else "the engine"


def check_engine(spec: str | None) -> None:
    if spec is not None:
        _generations(None, spec)


def _generations(store_engine: str | None, spec: str | None) -> list[Scheme]:
    if spec is not None and spec.partition(":")[0].strip().lower() == NO_POOL:
        return []
    return generations_in_front(store_engine, spec)


def engine_notices(explanation: Explanation, spec: str | None) -> Iterator[Notice]:
    old, pool = explanation.old, explanation.facts.blocks.pool
    if spec is not None and not old.behind:
        yield Notice(
            "engine-in-front",
            "--engine has no effect here. It is for a store that sits behind another engine's "
            "prefix cache.",
        )
    if pool is None or (front := get_engine(old.engine).in_front) is None:
        return
    title = front_title(old)
    if count := explanation.judgement.through_pool:
        text = (
            f"Entries that are tainted only through {title}'s own prefix cache: {count:,}. "
            f"{title} may have computed them after a cache hit on another namespace's block."
        )
        narrow = (
            f" kvaudit assumed that any release of {title} may have run. Name the oldest that "
            f"used this store, as in --engine {front.engine}@{front.example}, or pass "
            "--engine none if its prefix cache was off."
        )
        yield Notice("engine-in-front", text + narrow * (spec is None))
    if spec is None:
        return
    # The operator says that this release ran, so a field that it hashes must be in the log.
    oldest = _generations(old.engine, spec)[0]
    for (scheme, field), refusal in pool.blocks.refusals.items():
        if scheme == oldest and field and Trial(scheme, POOL_BLOCK_SIZE).can_merge():
            yield Notice(
                "engine-in-front",
                f"{refusal.location} names an adapter but has no {field}. The prefix cache of "
                f"{scheme_label(scheme.name)} hashes the {NOUNS[field]}, so kvaudit cannot rule "
                f"out a collision there. Add {field} to the log.",
                is_doubt=True,
            )
