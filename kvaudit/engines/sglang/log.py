"""SGLang's request log, from `--log-requests`, as text or as JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from kvaudit.evidence.requests.engine_logs import (
    NOT_ONLY_TOKENS,
    Logged,
    LogReader,
    call_arguments,
)
from kvaudit.files.errors import Malformed

# Only a line's first time stamp counts: a message may quote a client's text.
_TIME = rb"""(?:(?!\[\d{4}-)[^'"{]){0,200}\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)[^\]]*\] """
_TEXT = re.compile(_TIME + rb"(Receive|Finish): (?=obj=)")
_OTHER = re.compile(_TIME + rb"(?:server_args=|Prefill batch|Decode batch|Receive OpenAI: )")
_JSON = re.compile(rb'(?:%b)?(?=\{.*"event": ?"request\.(?:received|finished))' % _TIME)
_EVENTS = {b"Receive": "request.received", b"Finish": "request.finished"}
_NOT_PYTHON = re.compile(
    r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")| \.\.\. |<[^<>'"]*>"""
)
"""A string, which stays as it is; the mark of a shortened value; or an object's address."""
_SCOPE = {
    "lora_name": "lora_path",
    "lora_id": "lora_id",
    "extra_key": "extra_key",
    "salt": "cache_salt",
}
_NOT_TOKENS = (
    "image_data",
    "audio_data",
    "video_data",
    "input_embeds",
    "positional_embed_overrides",
    "session_params",
)
_CUT = "..."
_LONGEST_TEXT = 2048

_LEVEL = "Start SGLang with --log-requests-level 3"
_SHORTENED = f"Requests that SGLang shortened in its log. {_LEVEL}"
_NO_TOKENS = f"Requests without token ids. {_LEVEL}"
_ONLY_TEXT = "Requests that were sent as text, for which SGLang logs no token ids"


class SglangLog(LogReader):
    def __init__(self) -> None:
        self._running: WeakValueDictionary[str, Logged] = WeakValueDictionary()
        self._adapter_ids: dict[str, set[str]] = {}

    def read(self, number: int, line: bytes) -> list[Logged] | None:
        if head := _TEXT.match(line):
            event = call_arguments(_NOT_PYTHON.sub(_as_python, line[head.end() :].decode()))
            event["event"] = _EVENTS[head[2]]
        elif head := _JSON.match(line):
            event = json.loads(line[head.end() :])
        else:
            return [] if _OTHER.match(line) else None
        if event.get("event") not in _EVENTS.values():
            return [] if event.get("event") == "request.received.openai" else None
        time = event.get("timestamp") or (head[1].decode() if head[1] else None)
        found = (
            self._request(number, time, event | {"obj": obj, "out": out})
            for obj, out in _items(event)
        )
        return list(filter(None, found))

    def finish(self) -> list[Logged]:
        for request in self._running.values():
            self._guess_adapter_id(request)
        return []

    def _request(self, number: int, time: str | None, event: dict[str, Any]) -> Logged | None:
        """None if the line ends a request that an earlier line began."""
        obj, out = event["obj"], event["out"]
        scope = {ours: obj.get(theirs) for ours, theirs in _SCOPE.items()}
        new = Logged(number, record={**scope, "request_id": obj.get("rid"), "time": time})
        _add_tokens(new, obj)
        # A client can choose the id, so the id alone does not show that two lines are one request.
        key = repr((obj.get("rid"), scope | {"lora_id": None}, hash(new.tokens)))
        if event["event"] == "request.received":
            new.source, self._running[key] = event, new
            self._guess_adapter_id(new)
            return new
        request = self._running.pop(key, new)
        meta = _object(out.get("meta_info"))
        if not request.gaps and isinstance(out.get("output_ids"), list):
            out["output_ids"] = request.record["output_tokens"] = _start(out["output_ids"])
        request.record |= scope | {
            name: meta.get(name) for name in ("weight_version", "cached_tokens")
        }
        request.source = event
        request.unknown.clear()
        if scope["lora_id"]:
            self._adapter_ids.setdefault(str(scope["lora_name"]), set()).add(str(scope["lora_id"]))
        return new if request is new else None

    def _guess_adapter_id(self, request: Logged) -> None:
        """Only a request's last line has the id. Others may show the one that its name had."""
        name = request.record["lora_name"]
        if name and not request.source["obj"].get("lora_id"):
            ids = self._adapter_ids.get(str(name), set())
            request.record["lora_id"] = next(iter(ids)) if len(ids) == 1 else None
            request.unknown.add("lora_id")


def _as_python(match: re.Match[str]) -> str:
    return match[1] or ("+" if match[0].startswith(" ") else "{}")


def _items(event: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each request of a batch, with its output."""
    obj, out = event.get("obj"), event.get("out")
    if not (isinstance(obj, dict) and "rid" in obj):
        raise Malformed("not a request")
    match obj.get("input_ids"), obj["rid"]:
        case ([list(), *_] as batch, _) | (_, [_, *_] as batch):
            for at in range(len(batch)):
                own = _item(out, at) if isinstance(out, list) else None
                yield {name: _item(value, at) for name, value in obj.items()}, _object(own)
        case _:
            yield obj, _object(out)


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _item(value: Any, at: int) -> Any:
    """With several samples of each prompt, SGLang repeats some of the lists and not others."""
    return value[at % len(value)] if isinstance(value, list) and value else value


def _add_tokens(request: Logged, obj: dict[str, Any]) -> None:
    tokens = obj.get("input_ids")
    # A shortened string is {} from a text line, and three characters over the limit from JSON.
    scope = [obj.get(name) for name in _SCOPE.values()]
    if any(obj.get(name) not in (None, []) for name in _NOT_TOKENS):
        request.gaps.add(NOT_ONLY_TOKENS)
    elif tokens == _CUT or any(v == {} or len(str(v)) == _LONGEST_TEXT + len(_CUT) for v in scope):
        request.gaps.add(_SHORTENED)
    elif not isinstance(tokens, list):
        request.gaps.add(_ONLY_TEXT if "input_ids" in obj else _NO_TOKENS)
    else:
        if _CUT in tokens:
            request.gaps.add(_SHORTENED)
        obj["input_ids"] = _start(tokens)
        request.tokens = json.dumps(obj["input_ids"]).encode()


def _start(tokens: list[Any]) -> list[Any]:
    """A key covers all tokens before it, so those after a cut are of no use."""
    return tokens[: tokens.index(_CUT)] if _CUT in tokens else tokens
