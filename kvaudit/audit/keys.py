"""Keys as small integers, so that the rule is arithmetic on columns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xxhash

from kvaudit.core.columns import NONE, Ids, Mask, Words, key_bytes
from kvaudit.core.entries import Entries
from kvaudit.core.numbering import PRINT_WORDS, SLICE, Numbering, fingerprints


def suffix_marks(suffixes: Sequence[str]) -> Words:
    """What to XOR into a fingerprint so that it covers the key's suffix too."""
    marks = (
        xxhash.xxh3_128_digest(suffix.encode(errors="surrogatepass")) if suffix else b""
        for suffix in suffixes
    )
    return key_bytes(marks, 8 * PRINT_WORDS).view(np.uint64)


def number_entries(entries: Entries, keys: Numbering) -> Ids:
    """The key number of each entry."""
    sizes = np.array([form.key_size for form in entries.forms])
    marks = suffix_marks([form.suffix for form in entries.forms])
    numbers = np.empty(len(entries), np.int32)
    for start in range(0, len(entries), SLICE):
        part = slice(start, start + SLICE)
        form = entries.form[part]
        prints = marks.take(form, axis=0)
        for size in set(sizes.tolist()):
            prints ^= fingerprints(entries.keys[part], size) * (sizes[form] == size)[:, None]
        numbers[part] = keys.number(prints)
    return numbers


def marked(numbers: Ids, count: int) -> Mask:
    """A column over keys, with a spare last row so that indexing it with NONE gives False."""
    column = np.zeros(count + 1, np.bool_)
    column[numbers] = True
    column[NONE] = False
    return column
