"""Keys that are claimed for two models, two versions of the weights, or two sets of embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvaudit.audit.blocks import Blocks
from kvaudit.core.columns import NONE, Mask, Table
from kvaudit.core.scheme import Scheme

CERTAIN = ("weight_version", "prompt_embeds", "input_embeds")
"""Two values of one of these mean two different pages. Two names may be of one model."""


def conflicts(blocks: Blocks, schemes: Sequence[Scheme], field: str) -> Mask:
    """The keys that are claimed by two requests which differ in a field of their `Producer`."""
    found = np.zeros(blocks.key_count + 1, np.bool_)
    values: Table[str | None] = Table()
    # A line without embeddings has none. One without a model or a version just does not say.
    by_producer = [
        values.id(value) if value is not None or field.endswith("_embeds") else NONE
        for value in (getattr(producer, field) for producer in blocks.producers)
    ]
    if len(values.values) < 2:
        return found
    value = np.array(by_producer, np.int32)[blocks.producer()]
    value[blocks.recorded] = NONE  # records do not show embeddings
    value, claims = value[value != NONE], [blocks.keys[s][value != NONE] for s in schemes]
    some_value = np.zeros(len(found), np.int32)
    for keys in claims:
        some_value[keys] = value
    for keys in claims:
        found[keys[some_value[keys] != value]] = True
    found[NONE] = False
    return found
