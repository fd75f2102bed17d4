"""`kvaudit migrate`."""

from pathlib import Path
from typing import Annotated

from kvaudit.cli.options import AuditFlags, ReportFlags, TargetArgument, option, with_groups


@with_groups
def migrate_command(
    target: TargetArgument,
    audit: AuditFlags,
    report: ReportFlags,
    to_scheme: Annotated[
        str, option("Schemes", "--to", metavar="SCHEME", help="The new release, such as vllm@0.31.")
    ],
    out: Annotated[
        Path | None, option("Result", "--out", metavar="DIR", help="Write a new cache here.")
    ] = None,
    dry_run: Annotated[bool, option("Result", "--dry-run", help="Show the plan alone.")] = False,
    like: Annotated[
        Path | None,
        option(
            "Result",
            "--like",
            metavar="CONFIG_JSON",
            help="Name the folder as in a store that the new vLLM has begun.",
        ),
    ] = None,
    trust_log: Annotated[
        bool,
        option(
            "Evidence",
            "--trust-log",
            help="The evidence holds every request since the cache was empty.",
        ),
    ] = False,
) -> None:
    """Carry the sound entries to their keys under a new scheme, and leave the rest behind."""
    from kvaudit.api import migrate
    from kvaudit.cli.reporting import check_report, emit

    check_report(report, [target, *audit.inputs])
    result = migrate(
        target,
        to_scheme=to_scheme,
        out=out,
        dry_run=dry_run,
        trust_log=trust_log,
        like=like,
        **audit.keywords(),
    )
    repeated = [*audit.repeated(), *(["--like", str(like)] if like else [])]
    emit(result, report, evidence=repeated, private=audit.reveal)
