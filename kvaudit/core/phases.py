"""How far an in-place run got, as the name of its folder says."""

from __future__ import annotations

import re
from enum import Enum

HALFWAY = (
    "{} is half-migrated: an in-place run, or its rollback, was interrupted or is still going on. "
    "Repeat that command, or run `kvaudit rollback`."
)


class Phase(Enum):
    PREPARING = "preparing"
    """The journal is not whole, and the cache is untouched."""
    WITHDRAWING = "withdrawing"
    """From the old names to the run's folder."""
    PLACING = "placing"
    """From there to the new names. What stays behind is the quarantine."""
    DONE = "done"
    RECALLING = "recalling"
    """From the new names to the run's folder."""
    RESTORING = "restoring"
    """From there to the old names."""
    RESTORED = "restored"
    """Rolled back. All that is left is to delete the run."""
    DISPLACED = "displaced"
    """Rolled back, but for files whose names something else has taken since."""
    PURGING = "purging"

    @property
    def is_midway(self) -> bool:
        return self in (Phase.WITHDRAWING, Phase.PLACING, Phase.RECALLING, Phase.RESTORING)

    @property
    def is_litter(self) -> bool:
        return self in (Phase.PREPARING, Phase.RESTORED, Phase.PURGING)


_NAME = re.compile(rf"(\d{{4,9}})\.({'|'.join(phase.value for phase in Phase)})")


def parse_run(name: str) -> tuple[int, Phase] | None:
    """The number and the phase in the name of a run's folder."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), Phase(match[2])) if match else None
