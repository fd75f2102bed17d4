"""Pairs each page with the blocks that it may hold, and checks it with the model. Loads torch."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from kvaudit.core.columns import NONE, Ids, Mask, Table, marked
from kvaudit.core.entries import Status
from kvaudit.core.errors import InputError
from kvaudit.core.pages import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Chain,
    Mismatch,
    Page,
    PageLayout,
    Unchecked,
    Unsupported,
    Verdict,
)
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.request import Request
from kvaudit.core.scope import ADAPTER_FIELDS, Adapter, Scope
from kvaudit.pipeline.audit import Explanation
from kvaudit.pipeline.open import Inputs
from kvaudit.recompute.checker import Checker
from kvaudit.recompute.model import Reference
from kvaudit.stores.pages import PageSource

_LAYOUT_SAMPLES = 16
"""How many pages of each group are compared to find the group's layout."""
_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)

_NOT_FOUND = Unchecked("their tokens were not found when the evidence was read again")
_MEDIA = Unchecked("their prefix includes media, such as an image")
_HIDDEN = Unchecked("the evidence does not show their adapter")
_NOT_GIVEN = Unchecked("no --adapter-path NAME=PATH gives their adapter's weights")
_AMBIGUOUS = Unchecked(
    "the log has several paths for their adapter's name (pass --adapter-path LOGGED_PATH=PATH)"
)


class AdapterWeights:
    """Finds the folder with the weights of each adapter in the evidence."""

    def __init__(self, adapter_paths: Mapping[str, str], scopes: Iterable[Scope]) -> None:
        self._given = adapter_paths
        self._paths: dict[object, set[object]] = defaultdict(set)
        for adapter in filter(None, (scope.namespace.adapter for scope in scopes)):
            self._paths[adapter.name].add(adapter.path)
        self.names = {
            path: name for name, path in reversed(list(adapter_paths.items())) if _is_adapter(path)
        }
        """The name of the adapter in each `--adapter-path` folder."""

    def of(self, scope: Scope) -> str | Unchecked | None:
        """The adapter's folder, or why it is not known. None for the base model."""
        adapter = scope.namespace.adapter
        if adapter is None:
            return _HIDDEN if scope.unknown.issuperset(ADAPTER_FIELDS) else None
        folder = self._folder(adapter)
        if isinstance(folder, str) and folder not in self.names:
            raise InputError(
                f"--adapter-path: {folder} is not a folder with {' and '.join(_FILES)}. If that "
                f"is the path on the server, name a local copy with --adapter-path {folder}=FOLDER"
            )
        return folder

    def _folder(self, adapter: Adapter) -> str | Unchecked:
        if str(adapter.path) in self._given and adapter.path is not None:
            return self._given[str(adapter.path)]
        # Prefer the name: an id only reflects the order in which adapters were loaded.
        word = adapter.id if adapter.name is None else adapter.name
        folder = None if word is None else self._given.get(str(word))
        if folder is None:
            return _NOT_GIVEN
        if adapter.name is not None and len(self._paths[adapter.name] - {None}) > 1:
            is_this = os.path.abspath(folder) == os.path.abspath(str(adapter.path))
            return folder if is_this else _AMBIGUOUS
        return folder


def _is_adapter(folder: str) -> bool:
    return all(os.path.isfile(os.path.join(folder, name)) for name in _FILES)


class PageClaims:
    """A claim is an entry and a block that it may hold. They are columns, in evidence order."""

    def __init__(
        self, known: Explanation, inputs: Inputs, source: PageSource, weights: AdapterWeights
    ) -> None:
        self._hash_contents = known.contents
        self._inputs, self._source, self.block_size = inputs, source, known.block_size
        self.entry, self.row = _pairs(known)
        self.group = source.group[self.entry]
        blocks = known.facts.blocks
        self._content, self._scope = blocks.content[self.row], blocks.scope[self.row]

        self.verdicts: Table[Verdict] = Table()
        self._adapters: dict[int, str | None] = {}
        by_scope = np.full(len(blocks.scopes), self.verdicts.id(_NOT_FOUND), np.int32)
        for scope in np.unique(self._scope).tolist():
            folder = weights.of(blocks.scopes.values[scope])
            if isinstance(folder, Unchecked):
                by_scope[scope] = self.verdicts.id(folder)
            else:
                self._adapters[scope] = folder
        self.verdict = by_scope[self._scope]

    def pending(self, group: int | None = None) -> np.ndarray:
        """The claims without a verdict."""
        claims = np.flatnonzero(self.verdict == self.verdicts.id(_NOT_FOUND))
        return claims if group is None else claims[self.group[claims] == group]

    def have(self, kind: type[Mismatch | Unchecked]) -> Mask:
        return np.array([isinstance(v, kind) for v in self.verdicts.values], np.bool_)[self.verdict]

    def deciding(self) -> Ids:
        """Each entry's best claim. A shared page is wrong only if it is wrong for every block."""
        rank = self.have(Unchecked) + 2 * self.have(Mismatch)
        order = np.lexsort((rank, self.entry)).astype(np.int32)
        return order[np.unique(self.entry[order], return_index=True)[1]]

    def beyond_sample(self, entries: int) -> np.ndarray:
        claims = self.pending()
        chosen = self.scattered(np.unique(self.entry[claims]), entries)
        return claims[~np.isin(self.entry[claims], chosen)]

    def earliest(self, claims: np.ndarray, count: int) -> np.ndarray:
        """Each scope's first claim, then each one's second, and so on."""
        claims = claims[np.argsort(self._scope[claims], kind="stable")]
        scope = self._scope[claims]
        turn = np.arange(len(claims)) - scope.searchsorted(scope)
        return claims[np.argsort(turn, kind="stable")[:count]]

    @staticmethod
    def scattered(numbers: np.ndarray, count: int) -> np.ndarray:
        """A random sample that is the same on every run."""
        return np.random.default_rng(0).choice(numbers, min(count, len(numbers)), replace=False)

    def settle(self, claims: np.ndarray | int, verdict: Verdict) -> None:
        self.verdict[claims] = self.verdicts.id(verdict)

    def chains(self, claims: np.ndarray) -> Iterator[Chain]:
        """Rereads the evidence for the claims' tokens. Skips those with media or without tokens."""
        claims = claims[np.argsort(self._content[claims], kind="stable")]
        contents, firsts = np.unique(self._content[claims], return_index=True)
        bounds, waiting = np.append(firsts, len(claims)), np.ones(len(contents), np.bool_)
        left = len(contents)
        for request in self._inputs.requests() if left else ():
            count = np.array([-(-len(request.tokens) // self.block_size)], np.int32)
            own = self._hash_contents([request], count)
            places = contents.searchsorted(own).clip(max=len(contents) - 1)
            pages: dict[str | None, list[Page]] = defaultdict(list)
            for depth in np.flatnonzero((contents[places] == own) & waiting[places]).tolist():
                place, end = places[depth], min((depth + 1) * self.block_size, len(request.tokens))
                waiting[place], left = False, left - 1
                theirs = claims[bounds[place] : bounds[place + 1]]
                if end > _text_length(request):
                    self.settle(theirs, _MEDIA)
                    continue
                for claim in theirs.tolist():
                    read = partial(self._source.read, int(self.entry[claim]))
                    page = Page(claim, end, int(self.group[claim]), read)
                    pages[self._adapters[int(self._scope[claim])]].append(page)
            yield from (Chain(request.tokens, adapter, each) for adapter, each in pages.items())
            if not left:
                return


def _text_length(request: Request) -> int:
    return min([len(request.tokens), *request.digests, *(item.offset for item in request.media)])


def _pairs(known: Explanation) -> tuple[Ids, Ids]:
    """Pairs each entry with its block, and a shared entry with every block that has its key."""
    facts, judgement = known.facts, known.judgement
    is_shared = judgement.status == Status.SHARED
    has_block = np.isin(judgement.status, (Status.SOUND, Status.TAINTED))
    entries = np.flatnonzero(has_block & (judgement.block != NONE))
    pairs = [np.stack((judgement.block[entries], entries), axis=1)]

    holders = defaultdict(list)
    for entry in np.flatnonzero(is_shared).tolist():
        holders[int(facts.key[entry])].append(entry)
    wanted = marked(facts.key[is_shared], facts.blocks.key_count)
    for keys in (facts.blocks.keys[scheme] for scheme in known.generations):
        rows = np.flatnonzero(wanted[keys]).tolist()
        found = [(row, entry) for row in rows for entry in holders[int(keys[row])]]
        pairs.append(np.array(found, np.int64).reshape(-1, 2))
    row, entry = np.unique(np.concatenate(pairs), axis=0).astype(np.int32).T
    return entry, row


def settle_claims(
    claims: PageClaims, source: PageSource, model: str, device: str, adapters: Iterable[str]
) -> None:
    try:
        reference = Reference(model, device)
    except Unsupported as reason:
        claims.settle(claims.pending(), Unchecked(str(reason), is_doubt=True))
        return
    candidates: dict[int, list[PageLayout]] = {}
    for group in np.unique(claims.group[claims.pending()]).tolist():
        try:
            candidates[group] = source.layouts(group, reference.geometry, claims.block_size)
        except Unsupported as reason:
            claims.settle(claims.pending(group), Unchecked(str(reason), is_doubt=True))

    checker = Checker(reference, adapters, is_stated=source.is_stated)
    layouts = _find_layouts(checker, claims, candidates)
    stage = Stage("Recomputing", "blocks", len(claims.pending()))
    for chain in tracked(claims.chains(claims.pending()), stage, lambda chain: len(chain.pages)):
        for claim, verdict in checker.check(chain, layouts).items():
            claims.settle(claim, verdict)


def _find_layouts(
    checker: Checker, claims: PageClaims, candidates: dict[int, list[PageLayout]]
) -> dict[int, list[PageLayout]]:
    """Tries each scope's first blocks, which are cheap to compute, and then random pages."""
    found: dict[int, list[PageLayout] | Unchecked] = {}
    for choose in (claims.earliest, claims.scattered):
        left = {g: each for g, each in candidates.items() if not isinstance(found.get(g), list)}
        if left:
            samples = np.concatenate([choose(claims.pending(g), _LAYOUT_SAMPLES) for g in left])
            found |= checker.establish(list(claims.chains(samples)), left)
    for group, outcome in found.items():
        if isinstance(outcome, Unchecked):
            claims.settle(claims.pending(group), outcome)
    return {group: outcome for group, outcome in found.items() if isinstance(outcome, list)}
