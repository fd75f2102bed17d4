"""Checks what the options and the log say about adapters and models against each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from kvaudit.api.explanation import Explanation
from kvaudit.api.shortcomings import Remark
from kvaudit.audit.labels import listing
from kvaudit.audit.outside_the_hash import producer_conflict
from kvaudit.audit.scopes import distinct_pairs
from kvaudit.core.errors import InputError
from kvaudit.core.scope import Scope, Value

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
