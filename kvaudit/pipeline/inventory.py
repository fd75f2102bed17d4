"""What a scan can say of a store without evidence: what is there, and how to get evidence."""

from __future__ import annotations

from datetime import datetime, timezone

from kvaudit.core.results import Inventory
from kvaudit.engines.catalog import get_engine
from kvaudit.pipeline.audit import Audit


def take_inventory(audit: Audit) -> Inventory | None:
    target = audit.target
    if audit.has_history or not len(target.entries) or (stock := target.stock()) is None:
        return None
    engine = get_engine(target.hints.engines[0])
    oldest, newest = map(_as_time, stock.modified) if stock.modified else (None, None)
    # A suffix has `@` before its salt or each of its tags. The order of tags means nothing.
    spelled = {frozenset(form.suffix.split("@")) for form in target.entries.forms if form.suffix}
    return Inventory(
        engine=engine.name,
        store=stock.title,
        models=stock.models,
        entries=len(target.entries),
        bytes=stock.bytes,
        oldest=oldest,
        newest=newest,
        namespaces=len(spelled),
        next=engine.evidence_advice,
    )


def _as_time(seconds: float) -> datetime:
    """A file's time can be set to anything, and `datetime` has a narrower range."""
    return datetime.fromtimestamp(min(max(int(seconds), 0), 2**37), timezone.utc)
