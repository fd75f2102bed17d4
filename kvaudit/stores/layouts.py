"""Every known layout, and which of them a store has."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from kvaudit.stores.examples import TrtllmConnectorLayout, VllmConnectorLayout
from kvaudit.stores.layout import Layout
from kvaudit.stores.lmcache import InProcessLayout, L2Layout
from kvaudit.stores.sglang import SglangLayout
from kvaudit.stores.trtllm_mooncake import MooncakeLayout
from kvaudit.stores.vllm import VllmLayout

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
