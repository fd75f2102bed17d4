"""Builds messages and tools as vLLM passes them to a template. Key order affects the tokens."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from kvaudit.evidence.requests.text.body import Json
from kvaudit.evidence.requests.text.protocol import (
    BILLING_HEADER,
    NOT_TEXT,
    ChatRequest,
    Message,
    Rules,
    Tool,
    Unrenderable,
)
from kvaudit.files.errors import Malformed
from kvaudit.files.objects import refuse_deep

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
"""For each type of content part, the key that holds its text."""
_DECLARED_IN_PARTS = {"type", "name", "closed", "uuid", "prompt_cache_breakpoint", *_TEXT_KEYS}
_UNSET = (None, "auto")


def variables(request: ChatRequest) -> Json:
    """The template's variables, apart from the messages."""
    given, effort = request.chat_template_kwargs or {}, request.reasoning_effort
    tools = None if request.tools is None else list(map(_tool, request.tools))
    fields = {
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
        "documents": request.documents,
        "reasoning_effort": effort,
    }
    if effort is not None and "enable_thinking" not in given:
        fields["enable_thinking"] = effort != "none"
    layers = {"tools": tools}, given, fields
    return {name: v for layer in layers for name, v in layer.items() if v not in _UNSET}


def _tool(tool: Tool) -> Json:
    """Drops unknown keys. A missing description or schema becomes null."""
    function = msgspec.structs.asdict(tool.function)
    if function["defer_loading"] is None:
        function["defer_loading"] = tool.defer_loading
    dumped = {"type": tool.type, "function": _without_null(function, "strict", "defer_loading")}
    return _without_null(dumped | {"defer_loading": tool.defer_loading}, "defer_loading")


def _without_null(fields: Json, *names: str) -> Json:
    return {name: v for name, v in fields.items() if v is not None or name not in names}


def depends_on_release(given: Message) -> bool:
    """False only if `message` gives the same result under every release's rules."""
    return bool(given.refusal) or (given.role == "system" and BILLING_HEADER in str(given.content))


def message(given: Message, rules: Rules, *, as_parts: bool) -> Json:
    content = given.content
    if rules.refusal_is_content and given.role == "assistant" and not content:
        content = given.refusal if given.refusal and isinstance(given.refusal, str) else content
    drops_billing = rules.drops_billing_line and given.role == "system"
    parts = list(_parts(content, drops_billing=drops_billing))
    made: Json = {"role": given.role, "content": parts}
    if not as_parts:
        made["content"] = "\n".join(part["text"] for part in parts if part["text"])
    elif given.role == "tool":
        made["content"] = _joined(parts)
    if given.role == "assistant":
        if given.tool_calls:
            made["tool_calls"] = list(map(_call, given.tool_calls))
        reasoning = given.reasoning_content if given.reasoning is None else given.reasoning
        if reasoning is not None:
            made |= {"reasoning": reasoning, "reasoning_content": reasoning}
    elif given.role == "tool" and given.tool_call_id is not msgspec.UNSET:
        made["tool_call_id"] = given.tool_call_id
    made |= {key: v for key in ("name", "task") if isinstance(v := getattr(given, key), str)}
    if given.role == "developer":
        if given.tools:
            raise Unrenderable("tools in a developer message")
        made["tools"] = given.tools
    return made


def _parts(content: str | list[str | Json] | None, *, drops_billing: bool) -> Iterator[Json]:
    for given in [content] if isinstance(content, str) else content or ():
        part = {"type": "text", "text": given} if isinstance(given, str) else given
        key = _TEXT_KEYS.get(str(part.get("type")))
        if key is None or part.get("uuid") is not None:
            raise Unrenderable(NOT_TEXT)
        if not isinstance(text := part.get(key), str):
            raise Malformed(f"messages: a content part's {key} is not a string")
        if drops_billing and part["type"] == "text" and text.startswith(BILLING_HEADER):
            text = text.partition("\n")[2]
            if not text:
                continue
        others = {name: v for name, v in part.items() if name not in _DECLARED_IN_PARTS}
        yield {"type": "text", "text": text, **others}


def _joined(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _call(call: Json) -> Json:
    function = call.get("function")
    if not isinstance(function, dict):
        raise Unrenderable("a tool call that is not a function call")
    function = function | {"arguments": _arguments(function.get("arguments"))}
    call = call | {"function": _declared_first(function, "arguments", "name")}
    return _declared_first(call, "id", "function", "type")


def _arguments(given: Any) -> Json:
    if isinstance(given, str):
        refuse_deep(given.encode(errors="replace"))
        try:
            given = json.loads(given)
        except ValueError:
            return {}
    return given if isinstance(given, dict) else {}


def _declared_first(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields} | fields


def without_developer(messages: list[Json]) -> list[Json]:
    """For a template without a developer role: merges such messages into one system message."""
    if all(each["role"] != "developer" for each in messages):
        return messages
    messages = [
        {name: v for name, v in each.items() if name != "tools"} | {"role": "system"}
        if each["role"] == "developer"
        else each
        for each in messages
    ]
    if all(each["role"] != "system" for each in messages[1:]):
        return messages
    texts = (_joined(each["content"]) for each in messages if each["role"] == "system")
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(each for each in messages if each["role"] != "system")]
