"""The GDS backend's files: `<dd>/<dd>/<quoted key>.kvcache.safetensors`, and its `.metadata`."""

from __future__ import annotations

import json
import re
from urllib.parse import unquote

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.core.entries import Form
from kvaudit.engines.lmcache import names
from kvaudit.engines.lmcache.store import InProcessLayout
from kvaudit.stores.backend import Unreadable
from kvaudit.stores.layout import TEMPORARY, Sizes, Store

_HEADER_BYTES = 4096
_NAME = re.compile(r"(.*/|)[^/]{2}/[^/]{2}/([^/]+\.(?:kvcache\.safetensors|weka1))", re.DOTALL)
_UNFINISHED = re.compile(r"(.+?)(?:\.metadata)?\.tmp[^/.]{8}", re.DOTALL)


class GdsLayout(InProcessLayout):
    title = "LMCache's GDS store"
    hash_pattern = ""
    sidecar = ".metadata"

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        parsed = names.parse_file(match[1], unquote(match[2], errors="surrogateescape"))
        return parsed if parsed and parsed[0].name(parsed[1]) == name else None

    def is_metadata(self, name: str) -> bool:
        return self.parse(name.removesuffix(self.sidecar)) is not None

    def unfinished(self, name: str) -> str | None:
        match = _UNFINISHED.fullmatch(name)
        return match[1] if match else None

    def leftover(self, name: str) -> str | None:
        return TEMPORARY if self.unfinished(name) else None

    def header_size(self, head: bytes, size: int) -> int:
        return _HEADER_BYTES

    def damaged(self, store: Store, sizes: Sizes) -> Mask:
        wrong = sizes <= _HEADER_BYTES
        for row in np.flatnonzero(~wrong).tolist():
            wrong[row] = self._contradicts_header(store, row, int(sizes[row]))
        return wrong

    def short(self, store: Store, sizes: Sizes) -> Mask:
        """A file that agrees with its header is whole."""
        return np.zeros(len(sizes), np.bool_)

    def _contradicts_header(self, store: Store, row: int, size: int) -> bool:
        """The backend reads the header from the `.metadata` file, so that must agree too."""
        name = store.entries.name(row)
        try:
            header = store.backend.read(name, 0, _HEADER_BYTES)
            if header is None:
                return False
            start, end = json.loads(header[8:])["kvcache"]["data_offsets"]
            copy = store.backend.read(name + self.sidecar, 0, _HEADER_BYTES)
            return bool(size != _HEADER_BYTES + end - start or copy not in (None, header))
        except (Unreadable, ValueError, LookupError, TypeError, RecursionError):
            return True
