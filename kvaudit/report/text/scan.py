"""The text report on a cache: the verdict, its causes and the next step, on one screen."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvaudit.core.result import ScanResult
from kvaudit.report.terminal import VERDICT_STYLES, counted, plain, show, show_remarks, show_whole
from kvaudit.report.text.digest import show_findings

MEANINGS = {
    "sound": "one block claims the key, and its whole prefix is sound",
    "shared": "two blocks claim the key",
    "tainted": "built on a shared, foreign or damaged block",
    "unknown": "no evidence explains the key",
    "damaged": "missing, short or wrong",
}
STATUS_STYLES = {"sound": "green", "unknown": "yellow"}
AFTER_IN_PLACE = {
    "rollback": "To undo it:",
    "purge": "The quarantine is still on disk. To empty it, and give up the rollback:",
}
KINDS = {"snapshot": "snapshot", "store": "store", "listing": "listing", "events": "event stream"}


def render_scan(result: ScanResult, console: Console, evidence: Sequence[str] | None) -> None:
    show(console, Text.assemble(*_headline(result)))
    show(console, plain(_subject(result), "dim"))
    if result.entries["total"]:
        console.line()
        show(console, _statuses(result), 2)
    removes = result.command == "invalidate"
    if result.schemes and not removes:
        console.line()
        show(console, _side_by_side(result), 2)
    if not (result.written or removes):
        show_findings(result.findings, console)
    show_remarks(console, "Doubt", result.doubts, "yellow")
    show_remarks(console, "Note", result.notes)
    if removes or (result.from_scheme and result.can_migrate):
        console.line()
        show(console, plain(_removal(result) if removes else _plan(result)))
    if result.in_place and result.actions["keep"] < result.entries["total"]:
        for command_name, effect in AFTER_IN_PLACE.items():
            show(console, plain(effect))
            show_whole(
                console, plain(f"  kvaudit {command_name} {shlex.quote(result.target)}", "bold")
            )
    if evidence is not None and (command := _next_command(result, evidence)):
        show(console, plain(_next_step(result)))
        show_whole(console, plain(f"  {shlex.join(command)}", "bold"))


def _headline(result: ScanResult) -> tuple[Text, Text]:
    entries = result.entries
    total = counted(entries["total"], "entry", "entries")
    if result.command == "invalidate":
        word = "INCOMPLETE" if result.doubts else "DONE" if result.written else "PLAN"
        removed = (
            "quarantined" if result.in_place else "left out" if result.written else "to remove"
        )
        summary = f"  {result.actions['invalidate']:,} of {total} {removed}"
        return plain(word, "bold yellow" if result.doubts else "bold green"), plain(summary)
    if result.written:
        carried = entries["total"] - result.actions["invalidate"]
        return plain("DONE", "bold green"), plain(f"  {carried:,} of {total} in {result.written}")
    unsafe = entries["shared"] + entries["tainted"] + entries["damaged"]
    present = (f for f in result.findings if f.entries or f.scheme == result.from_scheme)
    hurts_pages = any(finding.impact not in (None, "misrouting") for finding in present)
    if unsafe and result.kind == "events" and not hurts_pages:
        summary = f"{unsafe:,} of {total} have or follow a hash that two blocks share"
    elif unsafe:
        summary = f"{unsafe:,} of {total} must not be served"
    elif result.verdict == "inconclusive":
        summary = "the evidence does not show that this cache is clean"
    elif result.findings:
        summary = f"none of {total} is known to be affected yet"
    else:
        summary = f"no namespace in the evidence shares any of {total}"
    return plain(result.verdict.upper(), VERDICT_STYLES[result.verdict]), plain(f"  {summary}")


def _subject(result: ScanResult) -> str:
    parts = [f"{result.target} ({KINDS[result.kind]})"]
    if result.from_scheme:
        parts += [result.from_scheme, f"blocks of {result.block_size}"]
    if result.requests:
        parts.append(counted(result.requests, "request"))
    if result.namespaces:
        parts.append(counted(result.namespaces, "namespace"))
    return ", ".join(parts)


def _statuses(result: ScanResult) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right")
    for status, meaning in MEANINGS.items():
        if count := result.entries[status]:
            style = STATUS_STYLES.get(status, "red")
            table.add_row(plain(status, style), f"{count:,}", plain(meaning, "dim"))
    # Rounded down, so that 100% means every entry.
    percent = math.floor(result.coverage * 1000 + 1e-9) / 10
    table.add_row("explained", f"{percent:g}%", plain("of the entries, by the evidence", "dim"))
    return table


def _side_by_side(result: ScanResult) -> Table:
    table = Table.grid(padding=(0, 3))
    table.add_column()
    for _ in result.schemes:
        table.add_column(justify="right")
    table.add_row("Namespaces that", *(plain(each.scheme, "bold") for each in result.schemes))
    table.add_row("  get another's keys", *(f"{each.colliding:,}" for each in result.schemes))
    table.add_row("  miss by order", *(f"{each.order_sensitive:,}" for each in result.schemes))
    return table


def _plan(result: ScanResult) -> str:
    keep, rekey, invalidate = (f"{count:,}" for count in result.actions.values())
    if result.written:
        fate = "quarantined" if result.in_place else "left behind"
        return f"Under {result.to_scheme}: {keep} kept, {rekey} rekeyed, {invalidate} {fate}."
    return (
        f"Migrating to {result.to_scheme} keeps {keep}, rekeys {rekey}, invalidates {invalidate}."
    )


def _removal(result: ScanResult) -> str:
    kept = counted(result.actions["keep"], "entry", "entries")
    where = f"{result.written} holds the other {kept}; {result.target} is as it was. "
    return (where if result.written and not result.in_place else "") + (
        "A running engine still has its own copy in memory: restart it, or reset its prefix cache."
    )


def _next_step(result: ScanResult) -> str:
    if result.kind in ("listing", "events"):
        return "For the plan, entry by entry:"
    if result.needs_trust:
        return "Stop every writer. Then, if the evidence holds every request since it was empty:"
    return "Stop every writer. Then:"


def _next_command(result: ScanResult, evidence: Sequence[str]) -> list[str] | None:
    unchanged = result.actions["keep"] == result.entries["total"]
    if (
        result.written
        or result.doubts
        or unchanged
        or not (result.to_scheme and result.can_migrate)
    ):
        return None
    command = ["kvaudit", "migrate", result.target, *evidence]
    command += [] if "--to" in evidence else ["--to", result.to_scheme]
    if result.kind in ("listing", "events"):
        return [*command, "--dry-run", "--entries", "plan.jsonl"]
    return [*command, *["--trust-log"][: result.needs_trust], "--out", "migrated"]
