"""`kvaudit invalidate`."""

from pathlib import Path
from typing import Annotated

import typer

from kvaudit.cli.options import (
    AuditFlags,
    ReportFlags,
    ResultFlags,
    TargetArgument,
    ToScheme,
    option,
    with_groups,
)
from kvaudit.cli.quarantine import advice_on_interrupt

_PANEL = "What to remove"


@with_groups
def invalidate_command(
    target: TargetArgument,
    audit: AuditFlags,
    where: ResultFlags,
    report: ReportFlags,
    adapter: Annotated[
        list[str] | None,
        option(_PANEL, "--adapter", metavar="NAME", help="By name, path or id. Repeatable."),
    ] = None,
    salt_file: Annotated[
        list[Path] | None,
        option(_PANEL, "--salt-file", metavar="FILE", help="Tenants, one salt a line. Repeatable."),
    ] = None,
    prompts: Annotated[
        list[Path] | None,
        option(_PANEL, "--prompts", metavar="FILE", help="Requests, as in a log. Repeatable."),
    ] = None,
    unknown: Annotated[
        bool, option(_PANEL, "--unknown", help="Entries that no evidence attributes.")
    ] = False,
    to_scheme: ToScheme = None,
) -> None:
    """Remove an adapter's, a tenant's or some prompts' entries, and all that rests on them."""
    from kvaudit.api import invalidate
    from kvaudit.cli.reporting import emit

    with advice_on_interrupt(target):
        result = invalidate(
            target,
            adapters=adapter or (),
            salt_files=salt_file or (),
            prompts=prompts or (),
            unknown=unknown,
            to_scheme=to_scheme,
            **where.keywords(),
            **audit.keywords(report),
        )
    emit(result, report, private=audit.reveal)
    raise typer.Exit(3 if result.doubts else 0)
