"""`--entries`: one line an entry. Names can hold salts, so the file is for its owner alone."""

from __future__ import annotations

import json
from collections.abc import Iterator

from kvaudit.core.entries import Action, Codes, Entries, Status
from kvaudit.stores.target import Renaming


def entry_lines(
    entries: Entries, status: Codes, action: Codes, renaming: Renaming | None
) -> Iterator[bytes]:
    statuses, actions = ([kind.name.lower() for kind in kinds] for kinds in (Status, Action))
    for entry, (its_status, its_action) in enumerate(zip(status, action, strict=True)):
        line: dict[str, str | None] = {
            "key": entries.key(entry).hex(),
            "name": entries.name_as_given(entry),
            "status": statuses[its_status],
            "action": actions[its_action],
            "new_key": None,
            "new_name": None,
        }
        if renaming and renaming.carried[entry]:
            new_name = line["name"] if its_action == Action.KEEP else renaming.name(entry)
            line |= {"new_key": renaming.key(entry).hex(), "new_name": new_name}
        yield json.dumps(line).encode() + b"\n"
