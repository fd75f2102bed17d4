"""Reads what produced a request's KV: its model, its weights and its embeddings."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import msgspec
from xxhash import xxh3_128_hexdigest

from kvaudit.core.request import NO_PRODUCER, Producer, Request
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests.record import FieldMap
from kvaudit.evidence.requests.unread_fields import CLIENT_TEXT
from kvaudit.files.objects import Steps, descendants, first_byte, members

PRODUCER_PREFILTER = re.compile(rb"model|weight_version|_embeds")
"""Matches every line that has a producer field, so the other lines need no search."""

_FIELDS = {"model_name": "model", "model_id": "model"} | {name: name for name in Producer._fields}
_HARDWARE = frozenset({"cpu", "device", "gpu", "hardware", "user_agent"})
"""A `model` under these keys is a hardware model, not an LLM."""
_TAGS = re.compile(r"(?i)\b(?:tags?|labels)\b")
"""Tags are not searched, because they are secrets and a model's name gets printed."""
_LONGEST_NAME = 200


def read_producer(line: bytes, fields: FieldMap, matched: set[str]) -> dict[str, list[str]]:
    """For each field, the value at its `--field` path, or else every value under its name."""
    found: dict[str, list[msgspec.Raw]] = defaultdict(list)
    for path, value in descendants(members(line), _may_hold):
        if (field := _FIELDS.get(path[-1].rpartition(".")[2])) and not _TAGS.search(path[-1]):
            found[field].append(value)
        elif path[-1] in ("name", "id", "stringValue") and len(path) > 1:
            found[_FIELDS.get(path[-2].rpartition(".")[2], "")].append(value)
    for field in fields.paths.keys() & Producer._fields:
        mapped = fields.find(field, line)
        found[field] = [] if mapped is None else [mapped]
        matched.update([field] * len(found[field]))
    return {
        field: list(dict.fromkeys(filter(None, (_text(field, value) for value in found[field]))))
        for field in Producer._fields
        if field not in fields.absent
    }


def with_producer(
    request: Request,
    values: Mapping[str, list[str]],
    fields: FieldMap,
    adapter_paths: Mapping[str, str],
) -> Request:
    """Adds the producer. A `model` counts as an adapter only if `--adapter-path` lists it."""
    scope, models = request.scope, values.get("model", [])
    if adapter_paths and is_named_by_model(scope, fields):
        models = list(dict.fromkeys([str(scope.get("lora_name")), *models]))
        scope = scope.without("lora_name")
    # SGLang writes an adapter as BASE:ADAPTER.
    names = (name for model in models for name in (model, model.rpartition(":")[2]))
    if scope.namespace.adapter is None and (name := next(filter(adapter_paths.get, names), None)):
        adapter = ("lora_name", name), ("lora_path", adapter_paths[name])
        scope = Scope((*scope.without("lora_name", "lora_path").fields, *adapter))
    for own in filter(None, map(scope.get, ("lora_name", "lora_path"))):
        models = [model.removesuffix(f":{own}") for model in models if model != own]
    values = {**values, "model": [] if "lora_name" in fields.absent else models}
    producer = Producer(**{field: " / ".join(each) or None for field, each in values.items()})
    if scope is request.scope and producer == NO_PRODUCER:
        return request
    return replace(request, scope=scope, producer=producer)


def is_named_by_model(scope: Scope, fields: FieldMap) -> bool:
    """Whether the only sign of an adapter is a `model` field that was mapped to `lora_name`."""
    adapter, path = scope.namespace.adapter, fields.paths.get("lora_name", "")
    is_model = _FIELDS.get(path.rpartition(".")[2]) == "model"
    return is_model and adapter is not None and adapter.path is None and adapter.id is None


def _may_hold(path: Steps, value: msgspec.Raw) -> bool:
    name = path[-1]
    is_prompt_object = name == "prompt" and first_byte(value) == b"{"  # it may hold embeddings
    if (name in CLIENT_TEXT and not is_prompt_object) or name in _HARDWARE or _TAGS.search(name):
        return False
    return (
        _FIELDS.get(name.rpartition(".")[2]) == "model"
        or PRODUCER_PREFILTER.search(value) is not None
    )


def _text(field: str, value: msgspec.Raw) -> str | None:
    """The value as text. None if it is empty, or an object, which may hold a salt."""
    if bytes(memoryview(value)[:5]) in (b"null", b'""', b"[]"):
        return None
    if field.endswith("_embeds"):
        return xxh3_128_hexdigest(b"".join(bytes(value).split()))
    if first_byte(value) in b"{[":
        return None
    return str(msgspec.json.decode(value))[:_LONGEST_NAME]
