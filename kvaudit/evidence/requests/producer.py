"""Reads what produced a request's KV: its model, its weights and its embeddings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import msgspec
from xxhash import xxh3_128_hexdigest

from kvaudit.core.request import NO_PRODUCER, Producer, Request
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests.mapping import FieldMap
from kvaudit.evidence.requests.strangers import CLIENT_TEXT
from kvaudit.files.nested import Steps, descendants, first_byte
from kvaudit.files.objects import members

SIGN = re.compile(rb"model|weight_version|_embeds")
"""Every line that has one of these fields matches."""

_FIELDS = {"model_name": "model"} | {name: name for name in Producer._fields}
_CLIENT_OBJECTS = CLIENT_TEXT - {"prompt"} | {"functions", "response_format", "tools"}
_TAGS = re.compile(r"(?i)\b(?:tags?|labels)\b")
"""Tags are secrets, and a model's name is printed."""
_LONGEST_NAME = 200


def read_producer(line: bytes, fields: FieldMap, matched: set[str]) -> Producer:
    """Each field from its `--field` path, or else from the outermost place that has its name."""
    found: dict[str, msgspec.Raw] = {}
    for path, value in sorted(descendants(members(line), _may_hold), key=lambda m: len(m[0])):
        field = _FIELDS.get(path[-1].rpartition(".")[2])
        if field and not _is_empty(value) and not _TAGS.search(path[-1]):
            found.setdefault(field, value)
    for field in fields.paths.keys() & Producer._fields:
        found.pop(field, None)
        if (mapped := fields.find(field, line)) is not None:
            matched.add(field)
            found |= {} if _is_empty(mapped) else {field: mapped}
    return Producer(**{f: _text(f, value) for f, value in found.items() if f not in fields.absent})


def with_producer(
    request: Request, producer: Producer, fields: FieldMap, adapter_paths: Mapping[str, str]
) -> Request:
    """The OpenAI API names an adapter in `model`. Only `--adapter-path` says which names are."""
    scope, model = request.scope, producer.model
    if adapter_paths and is_named_by_model(scope, fields):
        scope, model = scope.without("lora_name"), str(scope.get("lora_name"))
    if model and scope.namespace.adapter is None:
        # SGLang writes an adapter as BASE:ADAPTER.
        names = (name for name in (model, model.rpartition(":")[2]) if name in adapter_paths)
        if name := next(names, None):
            adapter = ("lora_name", name), ("lora_path", adapter_paths[name])
            scope = Scope((*scope.without("lora_name", "lora_path").fields, *adapter))
    for field in ("lora_name", "lora_path"):
        if model and (adapter_name := scope.get(field)):
            model = None if model == adapter_name else model.removesuffix(f":{adapter_name}")
    producer = producer._replace(model=None if "lora_name" in fields.absent else model)
    if scope is request.scope and producer == NO_PRODUCER:
        return request
    return replace(request, scope=scope, producer=producer)


def is_named_by_model(scope: Scope, fields: FieldMap) -> bool:
    """Whether all that shows an adapter is a `model` field that was mapped to `lora_name`."""
    adapter, path = scope.namespace.adapter, fields.paths.get("lora_name", "")
    return path.rpartition(".")[2] == "model" and adapter is not None and adapter[1:] == (None,) * 2


def _may_hold(path: Steps, value: msgspec.Raw) -> bool:
    skipped = CLIENT_TEXT if first_byte(value) == b'"' else _CLIENT_OBJECTS
    return not (path[-1] in skipped or _TAGS.search(path[-1])) and bool(SIGN.search(value))


def _is_empty(value: msgspec.Raw) -> bool:
    return bytes(memoryview(value)[:5]) in (b"null", b'""', b"[]")


def _text(field: str, value: msgspec.Raw) -> str:
    if field.endswith("_embeds"):
        return xxh3_128_hexdigest(b"".join(bytes(value).split()))
    is_string = first_byte(value) == b'"'
    text = msgspec.json.decode(value, type=str) if is_string else bytes(value).decode()
    return text[:_LONGEST_NAME]
