"""A store as its names show it, whether they come from a folder or from a listing."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvaudit.core.columns import Ids, KeyBytes, Table
from kvaudit.core.entries import Entries, Form, SchemeHints
from kvaudit.core.findings import Notice
from kvaudit.core.scheme import Scheme
from kvaudit.stores.layout import Layout, Site
from kvaudit.stores.target import Destination, Target, Upgrade

WIDEST_KEY = 32
_MODELS_SHOWN = 4

STRAY = "Names that fit no known form, and are left as they are"
EXCLUDED = "Names that --only leaves out, and are not audited"
METADATA = "Metadata"

_CHOOSE = "Choose one store's names with --only TEXT, and run once for each store."


class Sorter:
    """Sorts names into entries and the rest, and counts the rest by kind."""

    def __init__(self, layout: Layout, known: Sequence[Layout], only: str | None) -> None:
        self.layout = layout
        self.others: Counter[str] = Counter()
        self._rivals = {
            f"Names from {rival.title}, which are not audited": rival
            for rival in known
            if rival is not layout
        }
        self._only = only
        self._keys = bytearray()
        self._form = array("i")
        self._forms: Table[Form] = Table()

    def add(self, name: str) -> str | None:
        """Takes one name. Returns its kind if it is not an entry's."""
        if not self.wants(name):
            kind = EXCLUDED
        elif parsed := self._parse(name):
            self._form.append(self._forms.id(parsed[0]))
            self._keys += parsed[1].ljust(WIDEST_KEY, b"\0")
            return None
        elif self.layout.is_metadata(name):
            kind = METADATA
        else:
            fitting = (kind for kind, rival in self._rivals.items() if rival.parse(name))
            kind = self.layout.leftover(name) or next(fitting, STRAY)
        self.others[kind] += 1
        return kind

    def wants(self, name: str) -> bool:
        return (self._only or "") in name

    def number(self, form: Form) -> int:
        return self._forms.id(form)

    def add_parsed(self, keys: KeyBytes, form: Ids) -> None:
        """Takes many entries, with the `number` of each one's form."""
        self._keys += keys.data
        self._form.frombytes(form.tobytes())

    def _parse(self, name: str) -> tuple[Form, bytes] | None:
        return self.layout.parse(name)

    def site(self, root: Path | None) -> Site:
        entries = Entries(
            keys=np.frombuffer(self._keys, np.uint8).reshape(-1, WIDEST_KEY),
            form=np.asarray(self._form, np.int32),
            forms=self._forms.values,
            damaged=np.zeros(len(self._form), np.bool_),
        )
        return Site(self.layout.settle(entries), root)

    def notes(self) -> Iterator[str]:
        for kind, count in self.others.items():
            if count and kind != METADATA and kind not in self._rivals:
                yield f"{kind}: {count:,}."

    def doubts(self) -> Iterator[str]:
        for kind in self._rivals:
            if self.others[kind]:
                yield f"{kind}: {self.others[kind]:,}. This is {self.layout.title}. {_CHOOSE}"
        if self.others[STRAY] > len(self._form) > 0:
            yield (
                f"More names fit no known form ({self.others[STRAY]:,}) than are entries "
                f"({len(self._form):,}), and they may be pages too. If they are not, choose the "
                "store's names with --only TEXT."
            )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Named(Target):
    layout: Layout
    root: Path | None

    @property
    def site(self) -> Site:
        return Site(self.entries, self.root)

    def view(self, scheme: Scheme) -> Scheme:
        return self.layout.view(self.site, scheme)

    def rules_out(self, scheme: Scheme) -> bool:
        return self.layout.rules_out(self.site, scheme)

    def new_scheme(self, scheme: Scheme, *, is_default: bool) -> Scheme:
        return self.layout.new_scheme(self.site, scheme, is_default=is_default)

    def destination(self, upgrade: Upgrade) -> Destination:
        return self.layout.destination(self.site, upgrade)


def hints_of(layout: Layout, site: Site) -> SchemeHints:
    return SchemeHints(
        engines=layout.engines,
        short_keys=layout.has_short_keys(site),
        block_size=layout.block_size(site),
        never_spelled=layout.never_spelled(site),
    )


def notices_on_names(sorter: Sorter, site: Site) -> tuple[Notice, ...]:
    layout = sorter.layout
    return (
        *(Notice("other-names", text) for text in sorter.notes()),
        *(Notice("layout", text) for text in layout.notes(site)),
        *(Notice("missing-ranks", text) for text in _missing_ranks(layout, site)),
        *(Notice("unaudited-names", text, is_doubt=True) for text in sorter.doubts()),
        *(Notice("several-models", text, is_doubt=True) for text in _several_models(layout, site)),
    )


def _several_models(layout: Layout, site: Site) -> Iterator[str]:
    """A prompt has one hash under every model, so one model's log would claim all the files."""
    models = sorted(set(filter(None, map(layout.model, site.forms))))
    if len(models) > 1:
        shown = ", ".join(models[:_MODELS_SHOWN]) + ", ..." * (len(models) > _MODELS_SHOWN)
        yield (
            f"The names are of {len(models):,} models ({shown}), and no key shows which model "
            "a request went to. Run once for each model, with its own requests and with "
            "--only TEXT, where TEXT is in that model's names alone."
        )


def _missing_ranks(layout: Layout, site: Site) -> Iterator[str]:
    seen: dict[tuple[str | None, int], set[int]] = defaultdict(set)
    for form in site.forms:
        if rank := layout.rank(site, form):
            seen[layout.model(form), rank.ranks].add(rank.number)
    for (_, ranks), numbers in seen.items():
        if len(numbers) < ranks:
            yield (
                f"The engine ran with {ranks:,} ranks, and only {len(numbers):,} of them "
                f"{'has' if len(numbers) == 1 else 'have'} files here. If the other ranks "
                "write elsewhere, run the same command on their files too."
            )
