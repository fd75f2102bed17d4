"""Recomputes chains, and gives a verdict on each of their pages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice, product

import torch

from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.pages import Chain, Mismatch, Page, PageLayout, Unchecked, Unsupported, Verdict
from kvaudit.recompute.comparison import Comparison, LayoutSearch, compare, is_rearranged
from kvaudit.recompute.model import Reference

Layouts = Mapping[int, Sequence[PageLayout]]
"""Each group's candidate layouts. Once they are ranked, the first is the real one."""

_GUESSES = 256
"""Forward passes to spend on adapters that have not explained any page yet."""
_LAYOUT_GUESSES = 32

_GONE = Unchecked("they were removed while the check ran")
_ODD_SIZE = Unchecked("their size differs from that of the other pages", is_doubt=True)
_OTHER_LAYOUT = Unchecked(
    "they seem to be in another layout than the rest, and an engine reads only one", is_doubt=True
)
_WINDOW = Unchecked(
    "they differ from the model's KV, but an engine may drop tokens outside this model's sliding "
    "window",
    is_doubt=True,
)
_EXPERTS = Unchecked(
    "they differ from the model's KV, but in a mixture of experts rounding alone can cause that",
    is_doubt=True,
)


class Checker:
    def __init__(self, reference: Reference, adapters: Iterable[str], *, is_stated: bool) -> None:
        """`adapters` are tried on wrong pages. With `is_stated`, the store names its layout."""
        self._reference, self._is_stated = reference, is_stated
        self._explained: Counter[str | None] = Counter(dict.fromkeys([None, *adapters], 0))
        self._guesses = _GUESSES

    def establish(
        self, chains: Sequence[Chain], candidates: Layouts
    ) -> dict[int, list[PageLayout] | Unchecked]:
        """Ranks each group's layouts by how well they fit the pages of `chains`."""
        searches = {group: LayoutSearch(layouts) for group, layouts in candidates.items()}
        with _reporting_out_of_memory():
            for chain in chains:
                self._score_chain(chain, searches)
            # No layout fits if another adapter computed all of these pages, so try those too.
            for chain, adapter in islice(product(chains, self._explained), _LAYOUT_GUESSES):
                has_no_match = any(searches[page.group].has_no_match for page in chain.pages)
                if has_no_match and adapter != chain.adapter:
                    with suppress(InputError):
                        self._score_chain(replace(chain, adapter=adapter), searches)
        found: dict[int, list[PageLayout] | Unchecked] = {}
        for group, search in searches.items():
            try:
                found[group] = search.ranking()
            except Unsupported as reason:
                found[group] = Unchecked(str(reason), is_doubt=True)
        return found

    def _score_chain(self, chain: Chain, searches: Mapping[int, LayoutSearch]) -> None:
        try:
            for page in self._run(chain):
                if data := page.read():
                    searches[page.group].score_page(self._reference, data, page.end)
        except Unsupported as reason:
            for page in chain.pages:
                searches[page.group].obstacle = str(reason)

    def check(self, chain: Chain, layouts: Layouts) -> dict[int, Verdict]:
        """The verdict on each page of the chain, by its claim."""
        verdicts: dict[int, Verdict] = {}
        with _reporting_out_of_memory():
            try:
                for page in self._run(chain):
                    verdicts[page.claim] = self._verdict(page, layouts[page.group])
            except Unsupported as reason:
                rest = (page.claim for page in chain.pages if page.claim not in verdicts)
                verdicts |= dict.fromkeys(rest, Unchecked(str(reason)))
            self._find_other_adapter(chain, layouts, verdicts)
        return verdicts

    def _run(self, chain: Chain) -> Iterator[Page]:
        """Runs the model and yields the pages it covers. Raises Unsupported if any are left."""
        reference, tokens = self._reference, chain.tokens[: self._reference.longest]
        reason = "they lie beyond the model's longest context"
        if (unknown := tokens >= reference.vocabulary).any():
            tokens, reason = tokens[: unknown.argmax()], "a token is not in the model's vocabulary"
        pages = [page for page in chain.pages if page.end <= len(tokens)]
        if pages:
            reference.run(tokens[: max(page.end for page in pages)], chain.adapter)
        yield from pages
        if len(pages) < len(chain.pages):
            raise Unsupported(reason)

    def _verdict(self, page: Page, layouts: Sequence[PageLayout]) -> Verdict:
        data, layout = page.read(), layouts[0]
        if data is None:
            return _GONE
        seen = compare(self._reference, data, layout, page.end)
        if seen is None:
            return _ODD_SIZE
        if seen.is_right:
            return None
        is_unrelated = seen.is_unrelated
        others = (compare(self._reference, data, each, page.end) for each in layouts[1:])
        if (
            is_unrelated
            and not self._is_stated
            and (is_rearranged(seen, layout) or any(map(_is_right, others)))
        ):
            return _OTHER_LAYOUT
        if self._reference.has_window and not self._is_stated:
            return _WINDOW
        if self._reference.has_experts and not (is_unrelated or seen.differs[0].any()):
            return _EXPERTS
        return seen.mismatch(layout)

    def _find_other_adapter(
        self, chain: Chain, layouts: Layouts, verdicts: dict[int, Verdict]
    ) -> None:
        """Adds to each wrong page's verdict the adapter that did compute it, if one is found."""
        wrong = {
            page.claim: (page, verdict)
            for page in chain.pages
            if isinstance(verdict := verdicts[page.claim], Mismatch) and not verdict.is_blank
        }
        for adapter, successes in self._explained.most_common():
            if not wrong or adapter == chain.adapter or not (successes or self._guesses > 0):
                continue
            self._guesses -= not successes
            pages = [page for page, _ in wrong.values()]
            with suppress(InputError, Unsupported):  # no block asked for this adapter
                for page in self._run(Chain(chain.tokens, adapter, pages)):
                    data, layout = page.read() or b"", layouts[page.group][0]
                    if _is_right(compare(self._reference, data, layout, page.end)):
                        _, mismatch = wrong.pop(page.claim)
                        verdicts[page.claim] = mismatch._replace(computed_by=(adapter,))
                        self._explained[adapter] += 1


def _is_right(seen: Comparison | None) -> bool:
    return seen is not None and seen.is_right


@contextmanager
def _reporting_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise OperationFailed("the device ran out of memory: try --device cpu") from None
