"""The sentences that the text and HTML reports share, and the commands that they suggest."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from kvaudit.audit.labels import listing
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Finding, Verdict
from kvaudit.core.results import (
    PROPERTIES,
    CheckResult,
    Exposure,
    Inventory,
    PairOutcome,
    ScanResult,
    SchemeSummary,
)
from kvaudit.core.scope import Scope
from kvaudit.core.urls import is_url
from kvaudit.engines.catalog import get_scheme, scheme_label
from kvaudit.report.common import Result, counted, outcomes, subject

NAMESPACE = "A namespace is a request's adapter and tenant (salt, extra key or tags)."
STATUSES = {
    "sound": "the evidence shows no collision on its key or its prefix",
    "shared": "two namespaces or prompts get its key",
    "tainted": "built on a shared, damaged or other namespace's block",
    "unknown": "the evidence does not show who wrote it",
    "damaged": "its contents or its recorded key are wrong",
}
ACTIONS = {
    "keep": "the page keeps its name",
    "rekey": "the page gets its new key",
    "invalidate": "the page is dropped, and the engine computes it again if needed",
}
SERVED = {"observed": "was served", "inferred": "may have been served"}
MARKS: dict[PairOutcome | None, str] = {
    "pass": "ok",
    "fail": "FAIL",
    "waived": "waived",
    "untested": "?",
    "skipped": "skip",
    None: "-",
}
_MARKS_EXPLAINED: dict[PairOutcome | None, str] = {
    "untested": "not tested",
    "skipped": "not needed",
    None: "does not apply",
}
_READ_ONLY_KINDS = {"listing": "a list of stored names", "events": "KV events"}
_AFTER_IN_PLACE = {
    "rollback": "To undo this run:",
    "purge": "Quarantined files are still on disk. To delete them, and give up the rollback:",
}


class Headline(NamedTuple):
    word: str
    tone: Verdict
    """The verdict whose colour it takes."""
    summary: str


class Step(NamedTuple):
    """A command to run next."""

    purpose: str
    command: str


def headline(result: Result) -> Headline:
    if isinstance(result, CheckResult):
        return Headline(result.verdict.upper(), result.verdict, _check_summary(result))
    total, invalidated = result.entries["total"], result.actions["invalidate"]
    if result.command == "invalidate":
        word = "INCOMPLETE" if result.doubts else "DONE" if result.written else "PLAN"
        fate = "left out" if result.written else "would be removed"
        fate = "quarantined" if result.in_place else fate
        summary = f"{invalidated:,} of {entries(total)} {fate}"
        return Headline(word, "inconclusive" if result.doubts else "clean", summary)
    if result.written:
        where = (
            "migrated in place" if result.in_place else f"carried to the folder {result.written}"
        )
        return Headline("DONE", "clean", f"{total - invalidated:,} of {entries(total)} {where}")
    return Headline(result.verdict.upper(), result.verdict, _scan_summary(result))


def facts(result: Result) -> list[str]:
    """What was examined, for the line under the headline."""
    size = f"block size {result.block_size}"
    if isinstance(result, CheckResult):
        name, source = result.subject, result.source
        if result.routes:
            return [name, counted(result.requests, "test request")]
        where = f"{name} ({source})" if source else scheme_label(name)
        if not result.block_size:
            return [where, counted(result.requests, "test value")]
        against = [f"against {scheme_label(result.against)}"] if result.against else []
        return [where, *against, size, counted(result.requests, "test request")]
    kind = _READ_ONLY_KINDS.get(result.kind)
    parts = [f"{result.target} ({kind})" if kind else result.target or "the evidence alone"]
    if result.from_scheme:
        parts += [f"keys of {scheme_label(result.from_scheme)}", size]
    if result.requests:
        parts.append(counted(result.requests, "request"))
    if result.namespaces:
        parts.append(counted(result.namespaces, "namespace"))
    return parts


def _scheme(result: Result, name: str) -> str:
    """A scheme with its releases, unless the report's table of schemes gives them."""
    is_listed = isinstance(result, ScanResult) and name in (s.scheme for s in schemes(result))
    return name if is_listed else scheme_label(name)


def cause_facts(result: Result, alike: Sequence[Finding]) -> list[str]:
    """For the heading of findings with one cause: its fields or scheme, its impact and its size."""
    first, stored = alike[0], sum(finding.entries for finding in alike)
    where = ", ".join(first.fields) or _scheme(result, first.scheme or "")
    return list(filter(None, (where, first.impact, entries(stored) if stored else None)))


def explain_command(findings: Sequence[Finding]) -> str:
    rules = {finding.rule for finding in findings}
    return f"kvaudit explain {rules.pop() if len(rules) == 1 else 'RULE'}"


def steps(result: Result, repeated: Sequence[str] | None) -> list[Step]:
    if isinstance(result, CheckResult):
        return list(_check_steps(result))
    return list(_scan_steps(result, repeated))


# A cache


def entries(count: int) -> str:
    return counted(count, "entry", "entries")


def schemes(result: ScanResult) -> Sequence[SchemeSummary]:
    """The rows of the table of schemes."""
    return () if result.command == "invalidate" else result.schemes


def exposure(each: Exposure) -> str:
    reader, owner = _party(each.reader, each.reader_tenants), _party(each.owner, each.owner_tenants)
    text = f"{reader} {SERVED[each.basis]} {counted(each.tokens, 'token')} of {owner}"
    text += f" in {each.requests:,} requests" if each.requests > 1 else ""
    return f"{text}, {period(each.first, each.last)}" if each.first else text


def _party(namespace: str, tenants: Sequence[str]) -> str:
    return f"{listing(tenants, 3)} [{namespace}]" if tenants else namespace


def period(first: datetime | None, last: datetime | None) -> str:
    """To the minute, such as `2026-01-01 00:03 to 00:10 UTC`. Empty if the times are unknown."""
    if first is None or last is None:
        return ""
    start, end = (f"{time:%Y-%m-%d %H:%M}" for time in (first, last))
    return f"{start} UTC" if start == end else f"{start} to {end.removeprefix(start[:-5])} UTC"


def by_status(counts: Mapping[str, int]) -> dict[str, int]:
    """The count of each status, in the order in which reports show them."""
    return {status: counts[status] for status in STATUSES}


def counts(by_kind: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in by_kind.items() if count)


def percent(share: float) -> str:
    """Rounded down, so that 100% means every entry."""
    return f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


def inventory(found: Inventory) -> dict[str, str]:
    """Its rows, by their titles."""
    size = "" if found.bytes is None else f" ({decimal(found.bytes)})"
    spelled = counted(found.namespaces, "salt or set of tags", "salts or sets of tags")
    tenants = f"the names hold {spelled}" if found.namespaces else "the names do not show them"
    models = listing(found.models) if found.models else ""
    rows = {
        "Store": found.store,
        "Models" if len(found.models) > 1 else "Model": models,
        "Entries": f"{found.entries:,}{size}",
        "Written": period(found.oldest, found.newest),
        "Tenants": tenants,
    }
    return {title: text for title, text in rows.items() if text}


def outcome(result: ScanResult) -> str | None:
    """What becomes of the entries, if there is a plan for them."""
    if result.command == "invalidate":
        return _removal(result)
    if result.target is None:
        return _advice(result)
    changes_nothing = result.command != "migrate" and _is_unchanged(result)
    has_plan = result.from_scheme and result.can_migrate and not changes_nothing
    return _plan(result) if has_plan else None


def obstacles(result: ScanResult) -> list[str]:
    """What would stop a migration, apart from the doubts."""
    is_needless = result.command != "migrate" and (_is_unchanged(result) or result.doubts)
    if is_needless or not (result.target and result.can_migrate):
        return []
    return [each for each in result.obstacles if each not in result.doubts]


def can_roll_back(result: ScanResult) -> bool:
    return result.in_place and not _is_unchanged(result)


def _is_unchanged(result: ScanResult) -> bool:
    return result.actions["keep"] == result.entries["total"]


def _scan_summary(result: ScanResult) -> str:
    stored = result.entries
    total = entries(stored["total"])
    unsafe = stored["shared"] + stored["tainted"] + stored["damaged"]
    present = (f for f in result.findings if f.entries or f.scheme == result.from_scheme)
    hurts_pages = any(finding.impact not in (None, "misrouting") for finding in present)
    if unsafe and result.kind == "events" and not hurts_pages:
        return f"{unsafe:,} of {total} have or follow a shared event hash"
    if unsafe and result.target is None:
        return f"{unsafe:,} of {counted(stored['total'], 'key')} are shared or follow a shared key"
    if unsafe:
        return f"{unsafe:,} of {total} must not be served"
    if result.inventory:
        return f"without evidence, kvaudit cannot tell who wrote {total}"
    if any(each.basis == "observed" for each in result.exposures or ()):
        return "some requests were served another namespace's pages"
    if result.verdict == "inconclusive":
        return "the evidence does not show that this cache is clean"
    if dropped := sum(f.entries for f in result.findings if f.rule == "field-dropped"):
        affected = min(dropped, stored["total"])
        return f"{affected:,} of {total} have a key that leaves out a request field"
    if missing := [f.fields[0] for f in result.findings if f.rule == "missing-scope" and f.fields]:
        return f"some requests lack the required {listing(missing)}"
    if result.findings:
        return f"the faults below are not known to affect any of {total} yet"
    if result.recomputed:
        return f"{result.recomputed.right:,} of {total} were recomputed, and match the model"
    return f"no two namespaces in the evidence share any of {total}"


def _plan(result: ScanResult) -> str:
    keep, rekey, invalidate = (f"{result.actions[action]:,}" for action in ACTIONS)
    new = _scheme(result, result.to_scheme or "")
    if result.written:
        fate = "quarantined" if result.in_place else "left behind"
        return f"Migrated to {new}: {keep} kept, {rekey} rekeyed, {invalidate} {fate}."
    kept = entries(result.actions["keep"])
    effect = f"keeps {kept}, rekeys {rekey}, invalidates {invalidate}."
    advice = _advice(result)
    return f"{advice} Migrating {effect}" if advice else f"Migrating to {new} {effect}"


def _advice(result: ScanResult) -> str | None:
    """To upgrade, unless a field is lost before the hash, or another scheme has a fault too."""
    if len(result.schemes) != 2:
        return None
    old, new = result.schemes
    remains = any(
        each.rule == "field-dropped" or (each.severity == "high" and each.scheme != old.scheme)
        for each in result.findings
    )
    helps = old.colliding and not new.colliding and not remains
    return f"Use {new.scheme}, which has no such collisions." if helps else None


def _removal(result: ScanResult) -> str:
    kept = entries(result.actions["keep"])
    where = f"{result.written} holds the other {kept}, and {result.target} is unchanged. "
    return (where if result.written and not result.in_place else "") + (
        "A running engine still has its own copy in memory: restart it, or reset its prefix cache."
    )


def _scan_steps(result: ScanResult, repeated: Sequence[str] | None) -> Iterator[Step]:
    if result.inventory:
        again = ["kvaudit", result.command, _argument(subject(result)), *(repeated or ())]
        yield Step(
            f"No request log yet? {result.inventory.next}",
            shlex.join([*again, "--requests", "DIR"]),
        )
    if can_roll_back(result):
        journal = ["--journal", result.journal] if result.journal else []
        for name, purpose in _AFTER_IN_PLACE.items():
            if is_url(result.target):
                purpose = purpose.replace("files are still on disk", "objects still take room")
            yield Step(purpose, shlex.join(["kvaudit", name, _argument(subject(result)), *journal]))
    if repeated is not None and (command := _migrate_command(result, repeated)):
        yield Step(_migrate_purpose(result), shlex.join(command))


def _migrate_purpose(result: ScanResult) -> str:
    if result.kind in _READ_ONLY_KINDS:
        return "To write the plan for each entry to a file:"
    stop = "Stop all engines on this cache."
    if result.needs_trust:
        return f"{stop} If the evidence has every request since the cache was empty, run:"
    return f"{stop} Then run:"


def _migrate_command(result: ScanResult, repeated: Sequence[str]) -> list[str] | None:
    """None unless the command would work and change something."""
    if result.written or result.doubts or result.obstacles or _is_unchanged(result):
        return None
    if not (result.target and result.to_scheme and result.can_migrate):
        return None
    command = ["kvaudit", "migrate", _argument(subject(result)), *repeated]
    command += [] if "--to" in repeated else ["--to", result.to_scheme]
    if any(word.startswith("/dev/fd/") for word in command):  # from <(...), and gone by now
        return None
    if result.kind in _READ_ONLY_KINDS:
        return [*command, "--dry-run", "--entries", _free_name("plan", ".jsonl", command)]
    trust = ["--trust-log"] if result.needs_trust else []
    if is_url(result.target):
        return [*command, *trust, "--in-place"]
    return [*command, *trust, "--out", _free_name("migrated", "", command)]


def _argument(path: str) -> str:
    """A path that no command takes for an option."""
    return f"./{path}" if path.startswith("-") and path != "-" else path


def _free_name(stem: str, ending: str, command: Sequence[str]) -> str:
    """A name that is not taken, and is outside every folder that the command reads."""
    read = [Path(word).resolve() for word in command[2:] if os.path.isdir(word)]
    folder = Path()
    while any(map(folder.resolve().is_relative_to, read)) and folder.resolve() != Path("/"):
        folder /= os.pardir
    names = (folder / f"{stem}{f'-{n}' * (n > 1)}{ending}" for n in count(1))
    return str(next(name for name in names if not os.path.lexists(name)))


# A key function


def same_keys(result: CheckResult) -> str | None:
    """For an installed engine: which built-in schemes give its keys."""
    if result.equals is None:
        return None
    if not result.equals:
        return "Its keys match no built-in scheme."
    return f"Its keys match {listing(map(scheme_label, result.equals), len(result.equals))}."


def columns(result: CheckResult) -> list[str]:
    """The columns of its table."""
    probed = (each for each in PROPERTIES if any(each in row for row in result.table.values()))
    return [*probed, *(route.route for route in result.routes)]


def mark_legend(result: CheckResult) -> dict[str, str]:
    """The marks in its table that need explaining, with their meanings."""
    seen = {row.get(column) for row in outcomes(result).values() for column in columns(result)}
    return {MARKS[each]: meaning for each, meaning in _MARKS_EXPLAINED.items() if each in seen}


def waived_findings(result: CheckResult) -> list[str]:
    return [f"{each.rule}{_fields(each)}: {each.message}" for each in result.waived]


def _fields(finding: Finding) -> str:
    return f" ({', '.join(finding.fields)})" if finding.fields else ""


def _check_summary(result: CheckResult) -> str:
    if result.routes:
        summary = _server_summary(result)
    elif result.findings:
        summary = f"{counted(len(result.findings), 'fault')} in these keys"
    elif result.doubts:
        summary = "the probes do not show that these keys are sound"
    else:
        summary = f"the probes found no {'new ' if result.waived else ''}fault in these keys"
    waivers = {"waived finding": len(result.waived), "stale waiver": len(result.stale_waivers)}
    return ", ".join([summary, *(counted(n, noun) for noun, n in waivers.items() if n)])


def _server_summary(result: CheckResult) -> str:
    total, statuses = counted(len(result.routes), "route"), [each.status for each in result.routes]
    if result.findings:
        return f"cache hits across tenants or adapters on {statuses.count('findings')} of {total}"
    if result.doubts:
        return f"isolation could not be tested on {statuses.count('untested')} of {total}"
    return f"no {'new ' if result.waived else ''}cache hit across tenants or adapters on {total}"


def _check_steps(result: CheckResult) -> Iterator[Step]:
    if result.findings:
        yield from _hash_step(result)
        yield Step("For the risk and how to fix it:", explain_command(result.findings))


def _hash_step(result: CheckResult) -> Iterator[Step]:
    """Suggests `kvaudit hash` only where it would print the keys that were checked."""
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
        whole = " (each ends with the suffix)" if any(suffixes) else ""
        yield Step(f"To see a pair's keys{whole}, paste its two lines into:", shlex.join(command))
