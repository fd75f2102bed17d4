"""SGLang's objects in Mooncake: `[<tag>_]<model>_<key>_<ranks>_k`, and the same with `_v`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from kvaudit.core.entries import Form
from kvaudit.engines.sglang.store import layout_changes
from kvaudit.stores.layout import Layout, Store
from kvaudit.stores.target import Destination, Upgrade

# After the key come ranks and a pool, or the coordinates of a unified name. MLA has no rank.
_NAME = re.compile(
    r"([^/]*_|)([0-9a-f]{64})"
    r"(_(?:\d*|dcp\d+_cp\d+)(?:_\d+)?_[a-z]\w*|_u[a-z0-9]*v\d+-[0-9a-f]{16}[^/.]*)"
)
_NO_MODEL = (
    "These names do not hold the model. SGLang 0.5.19 and later look only for names that do, so "
    "they will not find these pages."
)


@dataclass(frozen=True, repr=False)
class Object(Form):
    head: str = ""
    tail: str = ""

    def name(self, key: bytes) -> str:
        return f"{self.head}{key.hex()}{self.tail}"


_form = lru_cache(maxsize=4096)(Object)


class SglangMooncakeLayout(Layout):
    title = "SGLang's Mooncake store"
    engines = ("sglang",)
    spells_keys_in_hex = True
    shares_server = True

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        match = _NAME.fullmatch(name)
        return match and (_form(32, "", match[1], match[3]), bytes.fromhex(match[2]))

    def model(self, form: Form) -> str | None:
        return _object(form).head[:-1] or None

    def other_halves(self, forms: Sequence[Form]) -> Sequence[Form]:
        """An MLA model, or its pool, has K alone."""

        def with_ending(form: Object, ending: str) -> Object:
            return replace(form, tail=form.tail[:-1] + ending)

        objects = list(map(_object, forms))
        split = {with_ending(each, "k") for each in objects if each.tail.endswith("_v")}
        return [
            with_ending(each, "v" if each in split else "k")
            if each in split or each.tail.endswith("_v")
            else each
            for each in objects
        ]

    def page_kind(self, store: Store, form: Form) -> str:
        return "kvaudit does not read SGLang's pages from Mooncake, where K and V lie apart"

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        warnings, refusals = layout_changes((), upgrade)
        if not all(map(self.model, store.forms)):
            warnings.append(_NO_MODEL)
        plain = super().destination(store, upgrade)
        return replace(plain, warnings=tuple(warnings), refusals=tuple(refusals))


def _object(form: Form) -> Object:
    assert isinstance(form, Object)
    return form
