"""`kvaudit migrate`."""

from pathlib import Path
from typing import Annotated

import typer

from kvaudit.cli.options import (
    AuditFlags,
    ModelFlags,
    ReportFlags,
    ResultFlags,
    TargetArgument,
    assignments,
    option,
    with_groups,
)
from kvaudit.cli.quarantine import advice_on_interrupt


@with_groups
def migrate_command(
    target: TargetArgument,
    audit: AuditFlags,
    where: ResultFlags,
    model: ModelFlags,
    report: ReportFlags,
    to_scheme: Annotated[
        str, option("Schemes", "--to", metavar="SCHEME", help="The new release, such as vllm@0.31.")
    ],
    like: Annotated[
        Path | None,
        option(
            "Result",
            "--like",
            metavar="CONFIG_JSON",
            help="Name the folder as in a store that the new vLLM has begun.",
        ),
    ] = None,
    new_adapter_path: Annotated[
        list[str] | None,
        option(
            "Result",
            "--new-adapter-path",
            metavar="NAME=PATH",
            help="Where the new release loads an adapter from, if that has changed. Repeatable.",
        ),
    ] = None,
    same_layout: Annotated[
        bool,
        option("Result", "--same-layout", help="The new SGLang is set to the old page layout."),
    ] = False,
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
    from kvaudit.cli.reporting import emit

    with advice_on_interrupt(target):
        result = migrate(
            target,
            to_scheme=to_scheme,
            trust_log=trust_log,
            like=like,
            same_layout=same_layout,
            new_adapter_paths=assignments("--new-adapter-path", "NAME=PATH", new_adapter_path),
            **where.keywords(),
            **model.keywords(),
            **audit.keywords(report),
        )
    repeated = [*audit.repeated(), "--to", to_scheme, *(["--like", str(like)] if like else [])]
    repeated += ["--same-layout"] if same_layout else []
    repeated += [word for each in new_adapter_path or () for word in ("--new-adapter-path", each)]
    repeated += model.repeated()
    emit(result, report, evidence=repeated, private=audit.reveal)
    raise typer.Exit(3 if result.obstacles else 0)
