"""The scopes in the evidence, where they were seen, and which of them can be one namespace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from kvaudit.core.columns import Ids, Mask, Table
from kvaudit.core.request import Location
from kvaudit.core.scope import Namespace, Scope


class Scopes:
    def __init__(self, values: Sequence[Scope], sightings: Sequence[Sequence[Location]]) -> None:
        self.values = values
        self.sightings = sightings
        """By scope: the first few places that it was seen."""
        namespaces: Table[Namespace] = Table()
        self.namespace = namespaces.ids(scope.namespace for scope in values)
        self.partial = np.array([bool(scope.unknown) for scope in values], np.bool_)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def spellings(self) -> dict[Namespace, list[Scope]]:
        spellings = defaultdict(list)
        for scope in self.values:
            spellings[scope.namespace].append(scope)
        return dict(spellings)

    def agree(self, first: Scope, second: Scope) -> bool:
        """Whether two scopes can be one namespace."""
        if first.namespace == second.namespace:
            return True
        # An event shows a load-order id, which matches just one spelling of a logged adapter.
        return any(
            partial.agrees_with(spelling)
            for partial, other in ((first, second), (second, first))
            if partial.unknown
            for spelling in ([other] if other.unknown else self.spellings[other.namespace])
        )

    def differ(self, first: Ids, second: Ids) -> Mask:
        """Row by row: whether two columns of scopes are certainly two namespaces."""
        differ: Mask = self.namespace[first] != self.namespace[second]
        if not self.partial.any():
            return differ
        unsure = np.flatnonzero(differ & (self.partial[first] | self.partial[second]))
        pairs, pair_of_row = distinct_pairs(first[unsure], second[unsure])
        agree = [self.agree(self.values[a], self.values[b]) for a, b in pairs]
        differ[unsure] = ~np.array(agree, np.bool_)[pair_of_row]
        return differ


def distinct_pairs(first: Ids, second: Ids) -> tuple[list[tuple[int, int]], np.ndarray]:
    """The distinct pairs in two columns of ids, and which of them each row holds."""
    packed, pair_of_row = np.unique(first.astype(np.int64) << 32 | second, return_inverse=True)
    return [divmod(pair, 1 << 32) for pair in packed.tolist()], pair_of_row
