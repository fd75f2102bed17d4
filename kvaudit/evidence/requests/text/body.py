"""Finds the request body in a line of a log, and reads its salt, tags and adapter."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvaudit.evidence.requests.record import SPELLINGS, FieldMap, split_batch
from kvaudit.evidence.requests.unread_fields import UnreadField, find_unread
from kvaudit.files.errors import PARSE_ERRORS, Malformed
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import members, refuse_deep, refuse_repeats

Json = dict[str, Any]

_PROMPTS = frozenset({"messages", "prompt", "prompt_embeds"})
_INPUTS = frozenset({"input", "label_token_ids"})
"""These show a body of another endpoint. A gateway's own fields may have such a name too."""
_ENDPOINTS = ("/responses", "/messages")
_FREE_FORM = _PROMPTS | {
    "instructions",
    "system",
    "chat_template_kwargs",
    "documents",
    "functions",
    "guided_json",
    "response_format",
    "structured_outputs",
    "tools",
}
"""The client chooses the keys in these fields, so a tool may have a parameter named salt."""
_TOKEN_IDS = [name for name, field in SPELLINGS.items() if field == "tokens"]
_TAG = "lmcache.tag."
_LONGEST_MODEL = 200


@dataclass(frozen=True, repr=False)
class Body:
    fields: Json
    path: str
    """The body's path in the line. Empty if the line is the body."""
    url: str | None
    record: Json
    """The line with kvaudit's field names. Its tokens are empty unless the line has token ids."""
    has_ids: bool
    base_model: str | None
    """The name in `model`, if that was not read as an adapter's."""

    def unread_fields(self, line: bytes) -> Iterator[UnreadField]:
        """The line's unread fields, except those that were read as part of the body."""
        others = {name: value for name, value in self.fields.items() if name not in _FREE_FORM}
        if "tags" in self.record:
            others.pop("kv_transfer_params", None)
        if not self.path:
            yield from find_unread(_encoded(others))
            return
        yield from (s for s in find_unread(line) if not f"{s.path}.".startswith(f"{self.path}."))
        others.pop("cache_salt", None)
        for each in find_unread(_encoded({"body": others})):
            path, shown = (self.path + name.removeprefix("body") for name in each[:2])
            yield each._replace(path=path, shown=shown)

    @cached_property
    def records(self) -> list[bytes]:
        """`record` as JSON. A batch of token ids gives one for each prompt."""
        return split_batch(_encoded(self.record))


def looks_like_body(line: bytes) -> bool:
    try:
        return any(
            name in _PROMPTS or name in _INPUTS or name == "body" for name, _ in members(line)
        )
    except PARSE_ERRORS:
        return False


def find_body(
    line: bytes, normalised: bytes, mapping: FieldMap, adapter_paths: Mapping[str, str]
) -> Body | None:
    """None if the line has no body. `normalised` is the line after `--field` mappings."""
    refuse_deep(line)
    own = [pair for pair in members(normalised) if pair[0] in SPELLINGS]
    refuse_repeats(own, tuple(SPELLINGS))
    record = {name: json.loads(bytes(value)) for name, value in own}
    # Parse as the server does: the last duplicate key wins, and numbers keep their type.
    whole = json.loads(line)
    places = {"": whole, "body": whole.get("body")}
    if "tokens" in mapping.paths and isinstance(record.get("tokens"), dict | str):
        places = {mapping.paths["tokens"]: record.pop("tokens")} | places
    has_ids = any(record.get(name) is not None for name in _TOKEN_IDS)
    objects = {path: fields for path, value in places.items() if (fields := _object(value))}
    paths = [path for path in objects if _PROMPTS.intersection(objects[path])]
    paths += [path for path in objects if path and _INPUTS.intersection(objects[path])]
    # A batch file's body may be for an endpoint that has no prompt.
    paths += ["body"] * ("body" in objects and "custom_id" in whole)
    paths += [""] * bool(_INPUTS.intersection(whole) and not has_ids)
    if not paths:
        return None
    path, fields = paths[0], objects[paths[0]]

    if not has_ids:
        record["tokens"] = []
    if path:
        _add_salt(record, fields, mapping)
    add_tags(record, fields)
    model = _add_adapter(record, fields, adapter_paths)
    is_in_doubt = model and "lora_name" not in mapping.absent
    url = whole.get("url") if isinstance(whole.get("url"), str) else ""
    url = url if path == "body" or url.partition("?")[0].endswith(_ENDPOINTS) else None
    return Body(fields, path, url, record, has_ids, model if is_in_doubt else None)


def _object(value: object) -> Json | None:
    """The value as an object. Some proxies log a body as a JSON string."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        refuse_deep(value.encode(errors="replace"))
        with suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, dict) else None


def _add_salt(record: Json, fields: Json, mapping: FieldMap) -> None:
    salt = fields.get("cache_salt")
    if salt is None or ("salt" in mapping.paths and record.get("salt") is not None):
        return
    if record.get("cache_salt") not in (None, salt):
        raise Malformed("cache_salt is given twice, with different values")
    record["cache_salt"] = salt


def add_tags(record: Json, fields: Json) -> None:
    given = fields.get("kv_transfer_params")
    if isinstance(given, dict) and record.get("tags") is None:
        tags = {name[len(_TAG) :]: v for name, v in given.items() if name.startswith(_TAG)}
        record |= {"tags": tags} if tags else {}


def _add_adapter(record: Json, fields: Json, adapter_paths: Mapping[str, str]) -> str | None:
    """Sets the adapter from `model`. Returns the name if it counts as the base model instead."""
    model = fields.get("model")
    if model is not None and not isinstance(model, str):
        raise Malformed("model: expected `str`")
    if not model or record.get("lora_name"):
        return None
    if model in adapter_paths:
        record["lora_name"] = model
        return None
    given = (name for name, value in record.items() if value not in (None, ""))
    has_adapter = any(CANONICAL.get(name) in ("lora_id", "lora_path") for name in given)
    return None if has_adapter else model[:_LONGEST_MODEL]


def _encoded(value: Json) -> bytes:
    return json.dumps(value).encode()
