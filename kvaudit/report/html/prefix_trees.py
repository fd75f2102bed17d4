"""The prefix tree around a collision. It is a nested list, which the styles lay out as a tree."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from kvaudit.core.entries import UNSAFE
from kvaudit.core.results import Branch, Rest, ScanResult, Tree
from kvaudit.report.common import counted
from kvaudit.report.html import marks
from kvaudit.report.html.markup import Content, name, tag
from kvaudit.report.html.page import Section, figures

BLOCKS_DRAWN = 6
PITCH = marks.SIDE + 1
_UNSAFE = {status.name.lower() for status in UNSAFE}
_LEAD = "A prompt is a chain of blocks, which forks where keys part. Heavy boxes are unsafe."
_ROOT = "A first block is tainted where namespaces share a root: KV is copied between its children."


def prefix_trees(result: ScanResult) -> Iterator[Section]:
    if (pictures := result.pictures) and pictures.trees:
        drawn = figures(_LEAD, map(_tree, pictures.trees), pictures.more_trees, "more such place")
        yield Section("spread", "How it spreads", drawn)


def _tree(tree: Tree) -> Element:
    start = f"from block {tree.before + 1:,}" if tree.before else "from the start"
    caption = tag(
        "figcaption",
        tag("b", counted(tree.unsafe, "unsafe entry", "unsafe entries")),
        tag("span.aside", f" {start} of a prompt"),
    )
    why = tag("p.aside", _ROOT) if tree.top.status == "tainted" and not tree.before else None
    return tag("figure.tree", caption, tag("ul", _branch(tree.top)), why)


def _branch(branch: Branch) -> Element:
    kind = branch.status or "absent"
    state = f"{counted(branch.blocks, 'block')}, {branch.status or 'not stored'}"
    others = branch.namespaces - len(branch.names)
    box = tag(
        f"div.run.{kind}" + ".unsafe" * (kind in _UNSAFE),
        _chain(kind, branch.blocks),
        tag("b", state),
        map(name, branch.names),
        tag("span.name", f"and {others:,} more") if others else None,
    )
    children = list(map(_branch, branch.children))
    if branch.rest and children:
        children.append(tag("li", tag("div.run.rest", _rest("and", branch.rest))))
    elif branch.rest:
        box.append(tag("div.beyond", _rest("then", branch.rest)))
    return tag("li", box, tag("ul", children) if children else None)


def _chain(kind: str, blocks: int) -> Element:
    """A long run has a dotted gap before its last block."""
    slots = min(blocks, BLOCKS_DRAWN)
    gap = slots - 2 if blocks > slots else None
    return tag(
        "svg.chain",
        tag("path.link", d=f"M{PITCH * gap} {marks.SIDE // 2}h{marks.SIDE}") if gap else None,
        (marks.block(kind, PITCH * slot) for slot in range(slots) if slot != gap),
        width=PITCH * slots,
        height=marks.SIDE,
        aria_hidden="true",
    )


def _rest(word: str, rest: Rest) -> Content:
    unsafe = "all" if rest.unsafe == rest.entries > 1 else f"{rest.unsafe:,}"
    held = f"{counted(rest.entries, 'entry', 'entries')}, {unsafe} unsafe"
    branches = counted(rest.branches, "more branch", "more branches")
    return tag("b", f"{word} {branches}"), tag("span.name", held)
