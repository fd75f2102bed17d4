"""Every known layout, and which of them a store has."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from kvaudit.engines.lmcache.mp_store import L2Layout
from kvaudit.engines.lmcache.store import InProcessLayout
from kvaudit.engines.sglang.store import SglangLayout
from kvaudit.engines.trtllm.store import MooncakeLayout, TrtllmConnectorLayout
from kvaudit.engines.vllm.example_store import VllmConnectorLayout
from kvaudit.engines.vllm.store import VllmLayout
from kvaudit.stores.layout import Layout

LAYOUTS: tuple[Layout, ...] = (
    VllmLayout(),
    SglangLayout(),
    InProcessLayout(),
    L2Layout(),
    VllmConnectorLayout(),
    TrtllmConnectorLayout(),
    MooncakeLayout(),
)

_VOTES = 1000


def layout_of(names: Iterable[str], only: str | None) -> Layout | None:
    """The layout that fits most of the first names that any fits."""
    chosen = (name for name in names if (only or "") in name)
    fitting = (layout for name in chosen for layout in LAYOUTS if layout.parse(name))
    votes = list(islice(fitting, _VOTES))
    return max(LAYOUTS, key=votes.count) if votes else None
