"""vLLM's request log, from `--enable-log-requests`.

A pattern is anchored at both ends of its message, and a client's text lies between the two. So
that text cannot pose as a field.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from kvaudit.core.scope import ADAPTER_FIELDS
from kvaudit.evidence.requests.engine_logs import (
    NOT_ONLY_TOKENS,
    Logged,
    LogReader,
    call_arguments,
)
from kvaudit.evidence.requests.text.body import add_tags
from kvaudit.files.errors import PARSE_ERRORS, Malformed

_HEAD = re.compile(
    rb"""[^'"{]{0,200}?(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[(\S+):\d+\] ?"""
)
_MESSAGES = {
    "body": r"Request (\S+) JSON body: (.*)",
    "details": r"Request (\S+) details: prompt: .*, prompt_token_ids: (None|\[[\d, ]*\]), "
    r"prompt_embeds shape: (None|torch\.Size\(\[[\d, ]*\]\))\.",
    "received": r"Received request (\S+): params: .*, lora_request: (None|LoRARequest\(.*\))\.",
    "output": r"Generated response (\S+)( \(streaming delta\))? details: output_token_ids: "
    r"[(\[]([\d, ]*)[)\]]",
}
"""Each kind of message is read by the method of `VllmLog` that has its name."""
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _MESSAGES.items()}
_BODY_ID = re.compile(r"(?:cmpl|generative-scoring)-(.+)-\d+|chatcmpl-(.+)|(.+)_0")
_MEDIA = re.compile(r"image|audio|video|file|embeds")
_BODIES_KEPT = 1 << 16

_NO_TOKENS = "Requests without token ids. Start vLLM with VLLM_LOGGING_LEVEL=DEBUG"
_NO_ADAPTER = "Requests whose adapter is unknown, since their `Received request` line is missing"
_NO_SALT = (
    "Requests whose salt is unknown. vLLM logs a salt only in a request's `JSON body` line, from "
    "0.31. --max-log-len cuts that line, and an X-Request-Id header hides whose it is"
)
_MAYBE_CUT = (
    "Requests whose salt may be cut off. vLLM 0.31 does not mark where --max-log-len cut a body, "
    "and these are the log's longest"
)


@dataclass(repr=False)
class _Body:
    scope: dict[str, Any] | None = None
    """None if the body does not show it."""
    has_media: bool = False
    unclosed_length: int = 0
    """Set if a salt may have been cut off unseen. 0.31 leaves out every body's closing brace."""
    requests: set[str] = field(default_factory=set)


class VllmLog(LogReader):
    def __init__(self) -> None:
        self._bodies: dict[str, _Body] = {}
        self._requests: WeakValueDictionary[str, Logged] = WeakValueDictionary()
        # --max-log-len cuts to one length, so a body is whole if another is longer.
        self._longest = 0
        self._maybe_cut: list[Logged] = []

    def read(self, number: int, line: bytes) -> list[Logged] | None:
        if not (head := _HEAD.match(line)):
            return None
        if not head[1].endswith(b"logger.py"):
            return []
        message = line[head.end() :].decode(errors="replace")
        for kind, pattern in _PATTERNS.items():
            if match := pattern.fullmatch(message):
                is_cached = not match[1].startswith("tokenize-") or kind == "body"
                return getattr(self, f"_{kind}")(number, *match.groups()) if is_cached else []
        if message.startswith(("Request", "Received")):
            raise Malformed("an unknown message")
        return []

    def finish(self) -> list[Logged]:
        for request in self._maybe_cut:
            request.unknown.add("salt")
        return [Logged(request.line, gaps={_MAYBE_CUT}) for request in self._maybe_cut]

    def _body(self, number: int, name: str, text: str) -> list[Logged]:
        body, earlier = _read_body(text), self._bodies.pop(name, None)
        if earlier and not earlier.requests and earlier.scope != body.scope:
            body.scope = None  # a client can choose the id, so two bodies may wait under one
        self._bodies[name] = body
        if len(self._bodies) > _BODIES_KEPT:
            del self._bodies[next(iter(self._bodies))]
        if len(text) > self._longest:
            self._longest, self._maybe_cut = len(text), []
        return []

    def _details(self, number: int, name: str, tokens: str, embeddings: str) -> list[Logged]:
        request = self._requests[name] = Logged(number, record={"request_id": name})
        request.unknown.update(ADAPTER_FIELDS)
        request.gaps.add(_NO_ADAPTER)
        ids = _BODY_ID.fullmatch(name)
        body = self._bodies.get(ids[ids.lastindex or 0] if ids else "", _Body())
        if body.scope is None or name in body.requests:
            request.unknown.add("salt")
            request.gaps.add(_NO_SALT)
        else:
            request.record |= body.scope
            self._maybe_cut += [request] * (body.unclosed_length == self._longest)
        body.requests.add(name)
        if embeddings != "None" or tokens == "None" or body.has_media:
            request.gaps.add(NOT_ONLY_TOKENS)
        else:
            request.tokens = tokens.encode()
        return [request]

    def _received(self, number: int, name: str, adapter: str) -> list[Logged]:
        request = self._requests.get(name)
        if request is None or _NO_ADAPTER not in request.gaps:
            return [Logged(number, gaps={_NO_TOKENS, _NO_SALT})]
        given = call_arguments(f"adapter={adapter}")["adapter"]
        if given is not None:
            names = {"lora_name": "lora_name", "lora_path": "lora_path", "lora_id": "lora_int_id"}
            if not (given and given.keys() >= {*names.values()}):
                raise Malformed("an unknown kind of adapter")
            request.record |= {ours: given[theirs] for ours, theirs in names.items()}
        request.unknown.difference_update(ADAPTER_FIELDS)
        request.gaps.remove(_NO_ADAPTER)
        return []

    def _output(self, number: int, name: str, is_delta: str | None, tokens: str) -> list[Logged]:
        if request := self._requests.get(name) or self._requests.get(f"{name}_0"):
            output = request.record.setdefault("output_tokens", [])
            if is_delta or not output:
                output += map(int, re.findall(r"\d+", tokens))
        return []


def _read_body(text: str) -> _Body:
    for ending in ("", "}"):
        with suppress(*PARSE_ERRORS):
            if isinstance(fields := json.loads(text + ending), dict):
                scope = {"salt": fields.get("cache_salt")}
                add_tags(scope, fields)
                may_be_cut = ending and "cache_salt" not in fields
                has_media = _has_media([fields.get("messages"), fields.get("input")])
                return _Body(scope, has_media, len(text) if may_be_cut else 0)
    return _Body()


def _has_media(value: Any) -> bool:
    if isinstance(value, dict):
        names = " ".join((str(value.get("type")), *value))
        return bool(_MEDIA.search(names)) or _has_media([value.get("content"), value.get("output")])
    return isinstance(value, list) and any(map(_has_media, value))
