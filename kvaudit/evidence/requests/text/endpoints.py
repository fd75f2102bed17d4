"""Rewrites the bodies of vLLM's other endpoints as the chat or completion that it runs for them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from kvaudit.evidence.requests.text.body import Body, Json
from kvaudit.evidence.requests.text.protocol import (
    BILLING_HEADER,
    NOT_TEXT,
    ChatRequest,
    CompletionRequest,
    TokenIds,
    Unrenderable,
)

_OTHER_ENDPOINT = "an unknown endpoint"
_IN_COMPLETIONS = {
    "prompt_embeds": "prompt embeddings",
    "chat_template": "a chat template of their own",
    "suffix": "a suffix",
    "system": "a `system` field outside /v1/messages",
}
_IN_RESPONSES = {
    "tools": "tools in /v1/responses",
    "previous_response_id": "an earlier response as their start",
    "previous_input_messages": "an earlier response as their start",
    "prompt": "a stored prompt",
}
_SERVER_TRUNCATES = "a truncation length that depends on the server's settings"
_OTHER_ITEM = "an input item other than a finished text message"


def parse(body: Body) -> ChatRequest | CompletionRequest:
    fields, url = body.fields, (body.url or "").partition("?")[0].rstrip("/")
    rewrite = _REWRITES.get(url.rpartition("/")[2] if url else _endpoint_of(fields))
    if rewrite is None:
        raise Unrenderable(_OTHER_ENDPOINT)
    fields = rewrite(fields)
    is_chat = fields.get("messages") is not None
    if is_chat and url and fields.get("prompt") is not None:
        is_chat = url.endswith("chat/completions")
    # Not strict, since the server takes "true" for true and "7" for 7.
    kind: Any = ChatRequest if is_chat else CompletionRequest
    request: ChatRequest | CompletionRequest = msgspec.convert(fields, kind, strict=False)
    if request.truncate_prompt_tokens is not None and request.truncate_prompt_tokens < 1:
        raise Unrenderable(_SERVER_TRUNCATES)
    return request


def _endpoint_of(fields: Json) -> str:
    """For a body without a URL. A bare `input` may as well be for an embedding."""
    given = {name for name, value in fields.items() if value is not None}
    if {"messages", "system"} <= given:
        return "messages"
    if "input" in given and given.isdisjoint({"messages", "prompt"}):
        return "responses" if given & {"instructions", "max_output_tokens"} else ""
    return "generative_scoring" if "label_token_ids" in given else "completions"


def _completions(fields: Json) -> Json:
    for name, cause in _IN_COMPLETIONS.items():
        if fields.get(name) is not None:
            raise Unrenderable(cause)
    return fields


class _Scoring(msgspec.Struct):
    query: str | TokenIds
    items: list[str | TokenIds]
    item_first: bool = False


def _scoring(fields: Json) -> Json:
    given = msgspec.convert(fields, _Scoring, strict=False)
    query, items = given.query, [each for each in given.items if isinstance(each, list)]
    if isinstance(query, str) or items != given.items:
        raise Unrenderable("text to score")
    return {"prompt": [item + query if given.item_first else query + item for item in items]}


class _Effort(msgspec.Struct):
    effort: str | None = None


class _Responses(msgspec.Struct):
    input: str | list[Json]
    instructions: str | None = None
    reasoning: _Effort | None = None
    truncation: str | None = "disabled"


def _responses(fields: Json) -> Json:
    for name, cause in _IN_RESPONSES.items():
        if fields.get(name):
            raise Unrenderable(cause)
    given = msgspec.convert(fields, _Responses)
    if given.truncation != "disabled":
        raise Unrenderable(_SERVER_TRUNCATES)
    asked = given.input
    items = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    chat = _chat(fields, given.instructions, list(map(_input_message, items)), given.reasoning)
    return chat | {"add_special_tokens": True}


def _input_message(item: Json) -> Json:
    role, content = item.get("role"), item.get("content")
    is_message = item.get("type", "message") == "message" and isinstance(content, str | list)
    is_plain = item.keys() <= {"type", "id", "status", "role", "content"}
    if not (is_message and is_plain) or item.get("status") not in (None, "completed"):
        raise Unrenderable(_OTHER_ITEM)
    match role, content:
        case "assistant", [{"type": "output_text", "text": str(text)}]:
            content = text
        case "user" | "system" | "developer", list(parts):
            if any(map(_is_not_input_text, parts)):
                raise Unrenderable(NOT_TEXT)
        case "user" | "system" | "developer" | "assistant", str():
            pass
        case _:
            raise Unrenderable(_OTHER_ITEM)
    return {"role": role, "content": content}


def _is_not_input_text(part: Any) -> bool:
    return not isinstance(part, dict) or part != {"type": "input_text", "text": part.get("text")}


class _Block(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[Json] | None = None


class _Turn(msgspec.Struct):
    role: str
    content: str | list[_Block]


class _Messages(msgspec.Struct):
    messages: list[_Turn]
    system: str | list[_Block] | None = None
    tools: list[Json] | None = None
    thinking: Json | None = None
    output_config: _Effort | None = None


def _messages(fields: Json) -> Json:
    given = msgspec.convert(fields, _Messages)
    if given.thinking and given.thinking.get("type") not in ("enabled", "adaptive"):
        raise Unrenderable("thinking turned off in /v1/messages")  # the effort is a server flag
    if isinstance(system := given.system, list):
        texts = (block.text or "" for block in system if block.type == "text")
        system = "".join(text for text in texts if not text.startswith(BILLING_HEADER))
    messages = [message for turn in given.messages for message in _turn(turn)]
    tools = given.tools and list(map(_tool, given.tools))
    return _chat(fields, system, messages, given.output_config) | {"tools": tools}


def _turn(turn: _Turn) -> Iterator[Json]:
    if turn.role not in ("user", "assistant"):  # where it goes depends on the server's flags
        raise Unrenderable("a system message among the turns of /v1/messages")
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    parts, thoughts, calls = [], [], []
    for block in turn.content:
        match block.type, turn.role:
            case "text", _:
                parts += [{"type": "text", "text": block.text}] if block.text else []
            case "thinking", _:
                thoughts += [] if block.thinking is None else [block.thinking]
            case "tool_use", _ if block.id:
                function = {"name": block.name or "", "arguments": json.dumps(block.input or {})}
                calls.append({"id": block.id, "type": "function", "function": function})
            case "tool_result", "user":
                call = block.tool_use_id or ""
                yield {"role": "tool", "tool_call_id": call, "content": _result(block.content)}
            case kind, _ if kind != "redacted_thinking":
                raise Unrenderable(NOT_TEXT)
    if parts or turn.role == "assistant":
        yield {
            "role": turn.role,
            "content": parts,
            "reasoning": "".join(thoughts) if thoughts else None,
            "tool_calls": calls,
        }


def _result(content: str | list[Json] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if not all(part.get("type") == "text" and type(part.get("text")) is str for part in content):
        raise Unrenderable(NOT_TEXT)
    return "\n".join(part["text"] for part in content)


def _tool(tool: Json) -> Json:
    schema = tool.get("input_schema")
    is_custom = tool.get("type") in (None, "custom") and tool.get("defer_loading") is None
    if not (is_custom and isinstance(schema, dict)):
        raise Unrenderable("a built-in or deferred tool in /v1/messages")
    function = {name: tool.get(name) for name in ("name", "description", "strict")}
    return {"function": function | {"parameters": schema | {"type": schema.get("type", "object")}}}


def _chat(fields: Json, system: str | None, messages: list[Json], how: _Effort | None) -> Json:
    transfer = fields.get("kv_transfer_params")
    if isinstance(transfer, dict) and transfer.get("prompt_token_ids"):
        raise Unrenderable("forwarded token ids outside /v1/chat/completions")
    return {
        "messages": [{"role": "system", "content": system}] * bool(system) + messages,
        "reasoning_effort": how and how.effort,
        "chat_template_kwargs": fields.get("chat_template_kwargs"),
    }


_REWRITES = {
    "completions": _completions,
    "responses": _responses,
    "messages": _messages,
    "generative_scoring": _scoring,
}
"""By the last part of the endpoint's path."""
