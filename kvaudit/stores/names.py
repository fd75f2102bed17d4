"""Sorts a store's names into entries and other files, for folders and listings alike."""

from __future__ import annotations

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from kvaudit.core import kernel
from kvaudit.core.columns import NONE, Ids, KeyBytes, Mask, Table
from kvaudit.core.entries import Entries, Form, SchemeHints
from kvaudit.core.findings import Notice
from kvaudit.core.scheme import Scheme
from kvaudit.stores.backend import Backend
from kvaudit.stores.layout import Layout, Store
from kvaudit.stores.listing_templates import Lines, Template
from kvaudit.stores.target import Destination, StoreSummary, Target, Upgrade

WIDEST_KEY = 32
_MODELS_SHOWN = 4
_VOTES = 1000
_FORMS_AT_ONCE = 8

STRAY = "Names in no known format, which are left untouched"
EXCLUDED = "Names that --only leaves out, which are not audited"
METADATA = "Metadata"

_CHOOSE = "Choose one store's names with --only TEXT, and run once for each store."


class KnownLayouts:
    """The layouts that a store may have, likeliest first."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.all = layouts
        self._likeliest = list(layouts)

    def fits(self, name: str) -> bool:
        """Whether a layout reads the name as an entry."""
        for place, layout in enumerate(self._likeliest):
            if layout.parse(name):
                if place:
                    self._likeliest.insert(0, self._likeliest.pop(place))
                return True
        return False

    def best_fit(self, names: Iterable[str]) -> Layout | None:
        """The layout that fits most of the first names that any layout fits."""
        fitting = (next((each for each in self.all if each.parse(name)), None) for name in names)
        votes = list(islice(filter(None, fitting), _VOTES))
        return max(self.all, key=votes.count) if votes else None

    def lowered(self, name: str) -> str:
        """The name with its hash in lower case, as its engine wrote it."""
        return self._hash.sub(lambda match: match[0].lower(), name, count=1)

    def is_entry(self, text: bytes) -> bool:
        name = text.decode(errors="surrogateescape")
        return any(layout.parse(each) for each in (name, self.lowered(name)) for layout in self.all)

    @cached_property
    def _hash(self) -> re.Pattern[str]:
        patterns = filter(None, (layout.hash_pattern for layout in self.all))
        return re.compile("|".join(patterns).replace("H", "[0-9a-fA-F]"))


class NameSorter:
    """Sorts names into entries and the rest, and counts the rest by kind."""

    def __init__(self, layout: Layout, known: KnownLayouts, only: str | None) -> None:
        self.layout = layout
        self.others: Counter[str] = Counter()
        self._other_layouts = {
            f"Names from {other.title}, which are not audited": other
            for other in known.all
            if other is not layout
        }
        self._only = only
        self._keys = bytearray()
        self._form = array("i")
        self._forms: Table[Form] = Table()

    def add(self, name: str) -> str | None:
        """Takes one name. Returns what kind of file it is, or None for an entry."""
        if not self.wants(name):
            kind = EXCLUDED
        elif parsed := self._parse(name):
            self._form.append(self._forms.id(parsed[0]))
            self._keys += parsed[1].ljust(WIDEST_KEY, b"\0")
            return None
        elif self.layout.is_metadata(name):
            kind = METADATA
        else:
            fitting = (kind for kind, other in self._other_layouts.items() if other.parse(name))
            kind = self.layout.leftover(name) or next(fitting, STRAY)
        self.others[kind] += 1
        return kind

    def add_entries(self, names: Sequence[str]) -> bool:
        """Takes the names at once if all are entries of a few forms. If not, it takes none."""
        if not (kernel.IN_USE and self.layout.spells_keys_in_hex and all(map(self.wants, names))):
            return False
        lines = Lines("\n".join([*names, ""]).encode(errors="surrogateescape"))
        if len(lines) != len(names):  # a name has a line break in it
            return False
        left = np.ones(len(lines), np.bool_)
        keys, form = np.zeros((len(lines), WIDEST_KEY), np.uint8), np.zeros(len(lines), np.int32)
        for _ in range(_FORMS_AT_ONCE):
            if not (parsed := self.layout.parse(names[int(left.argmax())])):
                break
            rows, found = Template.of(parsed[0], "").read(lines, left)
            keys[rows, : found.shape[1]], form[rows] = found, self.number(parsed[0])
            left[rows] = False
            if not left.any():
                self.add_parsed(keys, form)
                return True
        return False

    def wants(self, name: str) -> bool:
        return (self._only or "") in name

    def is_sidecar(self, name: str) -> bool:
        entry = name.removesuffix(self.layout.sidecar)
        return entry != name and self.wants(entry) and self.layout.parse(entry) is not None

    def number(self, form: Form) -> int:
        return self._forms.id(form)

    def add_parsed(self, keys: KeyBytes, form: Ids) -> None:
        """Takes many entries, with the `number` of each one's form."""
        self._keys += keys.data
        self._form.frombytes(form.tobytes())

    def _parse(self, name: str) -> tuple[Form, bytes] | None:
        return self.layout.parse(name)

    def entries(self) -> Entries:
        keys = np.frombuffer(self._keys, np.uint8).reshape(-1, WIDEST_KEY)
        form, intact = np.asarray(self._form, np.int32), np.zeros(len(keys), np.bool_)
        return self.layout.settle(Entries(keys, form, self._forms.values, intact))

    def notes(self) -> Iterator[str]:
        for kind, count in self.others.items():
            if count and kind != METADATA and kind not in self._other_layouts:
                yield f"{kind}: {count:,}."

    def doubts(self) -> Iterator[str]:
        for kind in self._other_layouts:
            if self.others[kind]:
                yield f"{kind}: {self.others[kind]:,}. This is {self.layout.title}. {_CHOOSE}"
        if self.others[STRAY] > len(self._form) > 0 and not self.layout.shares_server:
            yield (
                f"More names are in no known format ({self.others[STRAY]:,}) than are entries "
                f"({len(self._form):,}), and they may be unaudited pages. If they are not, choose "
                "the store's names with --only TEXT."
            )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class NamedTarget(Target):
    """A target whose entries are names in an engine's layout."""

    layout: Layout
    backend: Backend

    @property
    def store(self) -> Store:
        return Store(self.entries, self.backend)

    def summary(self) -> StoreSummary:
        models = {self.layout.model_title(self.store, form) for form in self.entries.forms}
        return StoreSummary(self.layout.title, tuple(sorted(filter(None, models))))

    def view(self, scheme: Scheme) -> Scheme:
        return self.layout.view(self.store, scheme)

    def rules_out(self, scheme: Scheme) -> bool:
        return self.layout.rules_out(self.store, scheme)

    def new_scheme(self, scheme: Scheme, *, is_default: bool) -> Scheme:
        return self.layout.new_scheme(self.store, scheme, is_default=is_default)

    def destination(self, upgrade: Upgrade) -> Destination:
        return self.layout.destination(self.store, upgrade)


def halves_of(layout: Layout, store: Store) -> Mask | None:
    partners = layout.partners(store.entries)
    return None if partners is None else np.equal(partners, NONE)


def hints_of(layout: Layout, store: Store) -> SchemeHints:
    return SchemeHints(
        engines=layout.engines,
        short_keys=layout.has_short_keys(store),
        block_size=layout.block_size(store),
        never_spelled=layout.never_spelled(store),
    )


def notices_on_names(sorter: NameSorter, store: Store) -> tuple[Notice, ...]:
    layout = sorter.layout
    return (
        *(Notice("other-names", text) for text in sorter.notes()),
        *(Notice("layout", text) for text in layout.notes(store)),
        *(Notice("missing-ranks", text) for text in _missing_ranks(layout, store)),
        *(Notice("unaudited-names", text, is_doubt=True) for text in sorter.doubts()),
        *(Notice("several-models", text, is_doubt=True) for text in _several_models(layout, store)),
    )


def _several_models(layout: Layout, store: Store) -> Iterator[str]:
    """A prompt has one hash under every model, so one model's log would claim all the files."""
    models = sorted(set(filter(None, map(layout.model, store.forms))))
    if len(models) > 1:
        shown = ", ".join(models[:_MODELS_SHOWN]) + ", ..." * (len(models) > _MODELS_SHOWN)
        yield (
            f"The names belong to {len(models):,} models ({shown}), and a key does not show which "
            "model a request went to. Run once for each model, with its own requests and with "
            "--only TEXT, where TEXT appears only in that model's names."
        )


def _missing_ranks(layout: Layout, store: Store) -> Iterator[str]:
    seen: dict[tuple[str | None, int], set[int]] = defaultdict(set)
    for form in store.forms:
        if rank := layout.rank(store, form):
            seen[layout.model(form), rank.ranks].add(rank.number)
    for (_, ranks), numbers in seen.items():
        if len(numbers) < ranks:
            yield (
                f"The engine ran with {ranks:,} ranks, and only {len(numbers):,} of them "
                f"{'has' if len(numbers) == 1 else 'have'} files here. If the other ranks "
                "write elsewhere, run the same command on their files too."
            )
