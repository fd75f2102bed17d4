"""Checks what the options say of adapters, models and the engine in front against the evidence."""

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
from kvaudit.engines.catalog import get_scheme, lineage
from kvaudit.pipeline.audit import Explanation

NO_POOL = "none"

# Who meets whom does not depend on these, and every generation takes them.
_ANY_OPTIONS = "algo=sha256,seed=0"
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


def unused_paths(given: Mapping[str, str], scopes: Iterable[Scope]) -> Iterator[Notice]:
    """`--adapter-path` only fills in what a log lacks."""
    logged: dict[str, Value] = {}
    for scope in scopes:
        name, path = str(scope.get("lora_name")), scope.shown("lora_path")
        if name in given and path not in (None, given[name]):
            logged.setdefault(name, path or "")
    for name, path in logged.items():
        yield Notice(
            "adapter-path",
            f"The log gives adapter {name} the path {path}, so its keys were computed from that "
            f"and not from --adapter-path. If the new release loads it from {given[name]}, "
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
            f"Requests that differ in model ({names}) get one key, as at "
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
        text = f"{both[0]!r} is an adapter on some lines of the log, and only a model on others."
        yield Notice("models", f"{text} {_SETTLE_MODELS}", is_doubt=True)
    elif len(taken_for_base) > 1:
        salts = {scope.get("salt") for scope in scopes}
        matters = any(_would_collide(explanation, name, salts) for name in taken_for_base)
        text = f"The log names several models ({names}), and all were taken for the base model."
        risk = " An adapter among them would share keys with other requests." * matters
        yield Notice("models", f"{text}{risk} {_SETTLE_MODELS}", is_doubt=matters)


def _would_collide(explanation: Explanation, name: str, salts: Collection[Value | None]) -> bool:
    """Whether an adapter of that name would get the keys of the base model, or of a tenant."""
    adapter = Scope.of({"lora_name": name, "lora_path": name})
    spellings = adapter, Scope((*adapter.fields, ("lora_id", 1)))
    others = [Scope(), *([Scope.of({"salt": name})] if name in salts else [])]
    trials = explanation.trials.values()
    return any(t.meet(ours, theirs) for t in trials for ours in spellings for theirs in others)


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


def engine_notices(explanation: Explanation, spec: str | None) -> Iterator[Notice]:
    pool = explanation.facts.blocks.pool
    if spec is not None and not explanation.old.behind:
        yield Notice(
            "engine-in-front", "--engine has no effect here: it is for LMCache behind vLLM."
        )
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
        yield Notice("engine-in-front", text + narrow * (spec is None))
    if spec is None:
        return
    # The operator says that this release ran, so it hashed a field that the log lacks.
    oldest = _generations(spec)[0]
    for (scheme, field), refusal in pool.blocks.refusals.items():
        if scheme == oldest and field and Trial(scheme, POOL_BLOCK_SIZE).can_merge():
            yield Notice(
                "engine-in-front",
                f"{refusal.location} names an adapter and has no {field}. {scheme.name} keys its "
                f"prefix cache by the {NOUNS[field]}, so a collision there cannot be ruled out. "
                "Add that field to the log.",
                is_doubt=True,
            )
