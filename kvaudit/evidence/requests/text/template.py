"""Inspects a chat template's source as vLLM does, to learn what input it takes."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from jinja2 import TemplateError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvaudit.core.errors import InputError

_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")
"""A tag that transformers adds to Jinja. It marks a span and does not change its text."""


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
    """The variables that hold `messages`. None where vLLM gives up: a target is not a name."""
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
    """Whether the template loops over a message's content. vLLM gives up on a tuple target."""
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
    """Whether the node reads one of the variables, or its `key`, through filters and slices."""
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
