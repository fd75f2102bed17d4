"""What vLLM hands to a chat template, and what it concludes from the template's source."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from jinja2 import TemplateError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvaudit.core.errors import InputError
from kvaudit.evidence.requests.text.body import Json
from kvaudit.evidence.requests.text.protocol import ChatRequest, Message, Rules, Tool, Unrenderable
from kvaudit.files.errors import Malformed
from kvaudit.files.objects import refuse_deep

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
"""By the type of a content part: where it keeps its text."""
_DECLARED_IN_PARTS = {"type", "name", "closed", "uuid", "prompt_cache_breakpoint", *_TEXT_KEYS}
_UNSET = (None, "auto")
_BILLING_HEADER = "x-anthropic-billing-header"


def variables(request: ChatRequest) -> Json:
    """All that the template is given besides the messages."""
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
    """Unknown keys go, and a missing description or schema becomes null."""
    function = msgspec.structs.asdict(tool.function)
    if function["defer_loading"] is None:
        function["defer_loading"] = tool.defer_loading
    dumped = {"type": tool.type, "function": _without_null(function, "strict", "defer_loading")}
    return _without_null(dumped | {"defer_loading": tool.defer_loading}, "defer_loading")


def _without_null(fields: Json, *names: str) -> Json:
    return {name: v for name, v in fields.items() if v is not None or name not in names}


def depends_on_release(given: Message) -> bool:
    """False only if `message` makes the same of it under any rules."""
    return bool(given.refusal) or (given.role == "system" and _BILLING_HEADER in str(given.content))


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
            raise Unrenderable("an image, audio or other content that is not text")
        if not isinstance(text := part.get(key), str):
            raise Malformed(f"messages: a content part's {key} is not a string")
        if drops_billing and part["type"] == "text" and text.startswith(_BILLING_HEADER):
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
        raise Unrenderable("a tool call that is not a function's")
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
    """For a template that knows no such role. All system messages then become one, the first."""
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


_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")
"""transformers' own tag, which marks a stretch and changes nothing in it."""


class Traits(NamedTuple):
    variables: frozenset[str]
    takes_parts: bool
    """Whether content comes as a list of parts, vLLM's `openai` format, and not as a string."""
    takes_parts_with_namespaces: bool
    """The same, for a release that follows `messages` into a Jinja namespace."""
    knows_developer: bool


@lru_cache(maxsize=16)
def traits(source: str) -> Traits:
    plain = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    try:
        tree = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        variables = frozenset(meta.find_undeclared_variables(tree))
    except (TemplateError, RecursionError) as error:
        place = f" at its line {line}" if (line := getattr(error, "lineno", None)) else ""
        raise InputError(f"the chat template is not valid Jinja{place}") from None
    knows_developer = '"developer"' in source or "'developer'" in source
    return Traits(
        variables,
        _takes_parts(tree, _aliases(tree, namespaces=False)),
        _takes_parts(tree, _aliases(tree, namespaces=True)),
        knows_developer,
    )


def _aliases(tree: nodes.Template, *, namespaces: bool) -> list[str] | None:
    """The variables that hold `messages`. None if vLLM gives up, on a target that is no name."""
    lists = ["messages"]
    for name in lists:
        for assignment in tree.find_all(nodes.Assign):
            target, value, found = assignment.target, assignment.node, set()
            if isinstance(target, nodes.Name) and _reads(value, [name]):
                found = {target.name}
            elif namespaces:
                found = _in_namespace(target, value, name)
            elif _reads(value, [name]):
                return None
            lists += found.difference(lists)
    return lists


def _in_namespace(target: nodes.Node, value: nodes.Node, name: str) -> set[str]:
    """Such as `ns.rest`, from `set ns.rest = NAME` or `set ns = namespace(rest=NAME)`."""
    match target, value:
        case nodes.NSRef(name=space, attr=attribute), _ if _reads(value, [name]):
            return {f"{space}.{attribute}"}
        case nodes.Name(name=space), nodes.Call(node=nodes.Name(name="namespace"), kwargs=given):
            return {f"{space}.{each.key}" for each in given if _reads(each.value, [name])}
    return set()


def _takes_parts(tree: nodes.Template, lists: list[str] | None) -> bool:
    """Whether it loops over a message's content. vLLM gives up on a target that is a tuple."""
    if lists is None:
        return False
    loops = list(tree.find_all(nodes.For))
    targets = [loop.target for loop in loops if _reads(loop.iter, lists)]
    messages = [target.name for target in targets if isinstance(target, nodes.Name)]
    if len(messages) < len(targets):
        return False

    holds_content = {id(loop): {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        parameters = _given_content(tree, macro, messages)
        holds_content |= {id(loop): parameters for loop in macro.find_all(nodes.For)}
    for loop in loops:
        is_named = isinstance(loop.iter, nodes.Name) and loop.iter.name in holds_content[id(loop)]
        if is_named or _reads(loop.iter, messages, "content"):
            return isinstance(loop.target, nodes.Name)
    return False


def _given_content(tree: nodes.Template, macro: nodes.Macro, messages: list[str]) -> set[str]:
    """The parameters for which some call passes a message's content."""
    names = [parameter.name for parameter in macro.args]
    return {
        name
        for call in tree.find_all(nodes.Call)
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name
        for name, value in (
            *zip(names, call.args, strict=False),
            *((keyword.key, keyword.value) for keyword in call.kwargs),
        )
        if name in names and _reads(value, messages, "content")
    }


def _reads(node: nodes.Node | None, names: list[str], key: str | None = None) -> bool:
    """Whether it is one of the variables, or its `key`, through any filters and slices."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _reads(node.node, names, key)
        case nodes.Getattr(node=nodes.Name(name=space), attr=attribute) if key is None:
            return f"{space}.{attribute}" in names
        case nodes.Getattr(attr=found) | nodes.Getitem(arg=nodes.Const(value=found)):
            inner = node.node
            is_key = key is not None and found == key
            return is_key and isinstance(inner, nodes.Name) and inner.name in names
    return key is None and isinstance(node, nodes.Name) and node.name in names
