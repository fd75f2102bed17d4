"""Builds the page as a tree. A string is always text, so no name can become markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from kvaudit.report.common import counted, printable

Content = Element | str | Iterable["Content"] | None

LONGEST_NAME = 160
LONGEST_SENTENCE = 2000
ITEMS_SHOWN = 30
_CODE = re.compile(r"(`[^`]+`|(?<!\S)--[a-z][a-z-]*)")


def tag(selector: str, /, *content: Content, **attributes: object) -> Element:
    """`selector` is a name and its classes, as in `p.note`. `aria_label` is `aria-label`."""
    name, *classes = selector.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for attribute, value in attributes.items():
        spelled = f"{value:.5g}" if isinstance(value, float) else printable(str(value))
        element.set(attribute.replace("_", "-"), spelled)
    _append(element, content)
    return element


def _append(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str):
        if len(element):
            element[-1].tail = (element[-1].tail or "") + printable(content)
        else:
            element.text = (element.text or "") + printable(content)
    else:
        for each in content or ():
            _append(element, each)


def clipped(text: str, longest: int = LONGEST_SENTENCE) -> str:
    """Cut in the middle, since names tend to differ at their ends."""
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 :]}"


def name(text: str) -> Element:
    """Set apart, so that a right-to-left name does not reorder the words around it."""
    return tag("bdi.name", clipped(text, LONGEST_NAME))


def prose(text: str) -> Content:
    """Options, and what our sentences put in backticks, are set as code."""
    parts = enumerate(_CODE.split(clipped(text)))
    return [tag("code", _words(part.strip("`"))) if number % 2 else part for number, part in parts]


def code(lines: Iterable[str]) -> Element:
    block = tag("pre", (tag("code", _words(line)) for line in lines))
    for line in block[:-1]:
        line.tail = "\n"
    return block


def _words(line: str) -> Content:
    """Each in a box of its own, or a line could break between an option's hyphens."""
    return [tag("span", word) if "-" in word else word for word in re.split("( )", line)]


def bullets(items: Sequence[str]) -> Content:
    listed = tag("ul.bullets", (tag("li", prose(item)) for item in items[:ITEMS_SHOWN]))
    return listed, more(len(items) - ITEMS_SHOWN, "more line")


def more(count: int, noun: str) -> Element | None:
    if count <= 0:
        return None
    return tag("p.aside", f"{counted(count, noun)}: ", prose("`--format json` lists them all."))
