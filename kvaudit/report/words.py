"""The sentences that the text and HTML reports share."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from kvaudit.audit.labels import listing
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Finding, Verdict
from kvaudit.core.results import CheckResult, Outcome, ScanResult
from kvaudit.core.scope import Scope
from kvaudit.engines.catalog import get_scheme
from kvaudit.report.common import counted


class Headline(NamedTuple):
    word: str
    tone: Verdict
    summary: str


class Step(NamedTuple):
    """A command to run next."""

    purpose: str
    command: str


MEANINGS = {
    "sound": "one block claims the key, and its whole prefix is sound",
    "shared": "two blocks claim the key",
    "tainted": "built on a shared, foreign or damaged block",
    "unknown": "no evidence explains the key",
    "damaged": "missing, short or wrong",
}
AFTER_IN_PLACE = {
    "rollback": "To undo it:",
    "purge": "The quarantine is still on disk. To empty it, and give up the rollback:",
}
KINDS = {"snapshot": "snapshot", "store": "store", "listing": "listing", "events": "event stream"}


def _scan_headline(result: ScanResult) -> Headline:
    entries = result.entries
    total = counted(entries["total"], "entry", "entries")
    if result.command == "invalidate":
        word = "INCOMPLETE" if result.doubts else "DONE" if result.written else "PLAN"
        removed = (
            "quarantined" if result.in_place else "left out" if result.written else "to remove"
        )
        summary = f"{result.actions['invalidate']:,} of {total} {removed}"
        return Headline(word, "inconclusive" if result.doubts else "clean", summary)
    if result.written:
        carried = entries["total"] - result.actions["invalidate"]
        return Headline("DONE", "clean", f"{carried:,} of {total} in {result.written}")
    unsafe = entries["shared"] + entries["tainted"] + entries["damaged"]
    present = (f for f in result.findings if f.entries or f.scheme == result.from_scheme)
    hurts_pages = any(finding.impact not in (None, "misrouting") for finding in present)
    if unsafe and result.kind == "events" and not hurts_pages:
        summary = f"{unsafe:,} of {total} have or follow a hash that two blocks share"
    elif unsafe:
        summary = f"{unsafe:,} of {total} must not be served"
    elif result.verdict == "inconclusive":
        summary = "the evidence does not show that this cache is clean"
    elif dropped := sum(f.entries for f in result.findings if f.rule == "field-dropped"):
        summary = f"{min(dropped, entries['total']):,} of {total} have a key that lacks a field"
    elif result.findings:
        summary = f"none of {total} is known to be affected yet"
    elif result.recomputed:
        summary = f"{result.recomputed.right:,} of {total} were recomputed, and are right"
    else:
        summary = f"no namespace in the evidence shares any of {total}"
    return Headline(result.verdict.upper(), result.verdict, summary)


def _scan_facts(result: ScanResult) -> list[str]:
    parts = [f"{result.target} ({KINDS[result.kind]})"]
    if result.from_scheme:
        parts += [result.from_scheme, f"blocks of {result.block_size}"]
    if result.requests:
        parts.append(counted(result.requests, "request"))
    if result.namespaces:
        parts.append(counted(result.namespaces, "namespace"))
    return parts


def percent(share: float) -> str:
    """Rounded down, so that 100% means every entry."""
    return f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


def outcome(result: ScanResult) -> str | None:
    """What becomes of the entries, if there is a plan for them."""
    if result.command == "invalidate":
        return _removal(result)
    changes_nothing = result.command != "migrate" and _is_unchanged(result)
    return (
        _plan(result) if result.from_scheme and result.can_migrate and not changes_nothing else None
    )


def obstacles(result: ScanResult) -> list[str]:
    """What would stop a migration, apart from the doubts."""
    is_needless = result.command != "migrate" and (_is_unchanged(result) or result.doubts)
    if is_needless or not result.can_migrate:
        return []
    return [each for each in result.obstacles if each not in result.doubts]


def _is_unchanged(result: ScanResult) -> bool:
    return result.actions["keep"] == result.entries["total"]


def _scan_steps(result: ScanResult, evidence: Sequence[str] | None) -> Iterator[Step]:
    if result.in_place and result.actions["keep"] < result.entries["total"]:
        for name, effect in AFTER_IN_PLACE.items():
            yield Step(effect, shlex.join(["kvaudit", name, _argument(result.target)]))
    if evidence is not None and (command := _next_command(result, evidence)):
        yield Step(_next_step(result), shlex.join(command))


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
    if result.written or result.doubts or result.obstacles or _is_unchanged(result):
        return None
    if not (result.to_scheme and result.can_migrate):
        return None
    command = ["kvaudit", "migrate", _argument(result.target), *evidence]
    command += [] if "--to" in evidence else ["--to", result.to_scheme]
    if any(word.startswith("/dev/fd/") for word in command):  # from <(...), and gone by now
        return None
    if result.kind in ("listing", "events"):
        return [*command, "--dry-run", "--entries", _free_name("plan", ".jsonl", command)]
    out = _free_name("migrated", "", command)
    return [*command, *["--trust-log"][: result.needs_trust], "--out", out]


def _argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") and path != "-" else path


def _free_name(stem: str, ending: str, command: Sequence[str]) -> str:
    """A name that is not taken, and is outside every folder that the command reads."""
    read = [Path(word).resolve() for word in command[2:] if os.path.isdir(word)]
    folder = Path()
    while any(map(folder.resolve().is_relative_to, read)) and folder.resolve() != Path("/"):
        folder /= os.pardir
    names = (folder / f"{stem}{f'-{n}' * (n > 1)}{ending}" for n in count(1))
    return str(next(name for name in names if not os.path.lexists(name)))


MARKS: dict[Outcome | None, str] = {
    "pass": "ok",
    "fail": "FAIL",
    "waived": "waived",
    "untested": "?",
    None: "-",
}
MARKS_EXPLAINED: dict[Outcome | None, str] = {"untested": "not tested", None: "does not apply"}


def _check_headline(result: CheckResult) -> Headline:
    return Headline(result.verdict.upper(), result.verdict, _summary(result))


def _summary(result: CheckResult) -> str:
    if result.findings:
        summary = f"{counted(len(result.findings), 'fault')} in these keys"
    elif result.doubts:
        summary = "the probes do not show that these keys are sound"
    else:
        summary = f"the probes found no {'new ' if result.waived else ''}fault in these keys"
    counts = {"waived finding": len(result.waived), "stale waiver": len(result.stale_waivers)}
    return ", ".join([summary, *(counted(n, noun) for noun, n in counts.items() if n)])


def _check_facts(result: CheckResult) -> list[str]:
    where = f"{result.subject} ({result.source})" if result.source else result.subject
    return [where, f"blocks of {result.block_size}", counted(result.requests, "request")]


def same_keys(result: CheckResult) -> str | None:
    if result.equals is None:
        return None
    same = listing(result.equals, most=len(result.equals)) if result.equals else None
    return f"Its keys are those of {same or 'no built-in scheme'}."


def briefly(finding: Finding) -> str:
    fields = f" ({', '.join(finding.fields)})" if finding.fields else ""
    return f"{finding.rule}{fields}: {finding.message}"


def _check_steps(result: CheckResult) -> Iterator[Step]:
    if rules := {finding.rule for finding in result.findings}:
        yield from _hash_step(result)
        rule = rules.pop() if len(rules) == 1 else "RULE"
        yield Step("For the risk and the remedy:", f"kvaudit explain {rule}")


def _hash_step(result: CheckResult) -> Iterator[Step]:
    """Only where `kvaudit hash` would print this subject's keys for the pairs."""
    examples = [finding.example for finding in result.findings if finding.example]
    name = result.subject if result.equals is None else next(iter(result.equals), "")
    try:
        scheme = get_scheme(name)
        suffixes = [scheme.suffix(Scope.of(r)) for example in examples for r in example.requests]
    except (InputError, ValueError):
        return
    if examples and not scheme.unstable:
        sizes = {example.block_size for example in examples}
        size = str(sizes.pop()) if len(sizes) == 1 else "N"
        command = ["kvaudit", "hash", name, "--requests", "-", "--block-size", size]
        whole = " (the suffix is part of each)" if any(suffixes) else ""
        yield Step(f"To see a pair's keys{whole}, paste its two lines into:", shlex.join(command))
