"""What a ledger changes in an audit: it has keys of some schemes only, and it may have gaps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kvaudit.audit.labels import listing
from kvaudit.audit.statuses import Facts
from kvaudit.audit.trials import Trial
from kvaudit.audit.unsettled import unsettled_groups
from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.core.findings import Notice
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import get_engine, get_scheme, lineage
from kvaudit.evidence.ledger.file import LedgerFile
from kvaudit.evidence.ledger.source import LedgerEvidence
from kvaudit.pipeline.audit import Audit, Explanation
from kvaudit.pipeline.open import Inputs
from kvaudit.pipeline.options import ScanOptions
from kvaudit.schemes.spec import Release
from kvaudit.schemes.views import in_full

_NO_TOKENS = "Without tokens, kvaudit cannot compute others."
_START_COLD = "Start that release on an empty cache."


def listed_schemes(ledger: LedgerEvidence | None) -> list[Scheme]:
    """The schemes that the ledgers have keys of, in the order for detection: the newest first."""
    found = []
    for file in ledger.files if ledger else ():
        for label in reversed(file.header.schemes):
            with suppress(InputError):  # A later kvaudit may know more generations.
                found.append(get_scheme(label))
    return list(dict.fromkeys(found))


def newest_listed(ledger: LedgerEvidence, old: Scheme, new: Scheme) -> Scheme:
    """The default for `--to`: `new`, or the last generation before it that all ledgers have."""
    line = lineage(old)
    later = line[line.index(old) :][::-1]
    return next((each for each in (new, *later) if not ledger.lacking(each)), old)


def require_keys(ledger: LedgerEvidence, new: Scheme) -> None:
    """Refuses a `--to` whose keys the ledgers cannot give."""
    newest = get_engine(new.engine).newest_release
    is_unknown = new.release and new.release > Release.parse(newest).number
    if new.unstable:
        why = (
            f"{new} draws a random root in each process, so no ledger can have its keys, and no "
            "page can be migrated to it."
        )
    elif lacking := ledger.lacking(new):
        why = f"{_has_only(lacking[0])}, and none of {new}. {_NO_TOKENS}"
    elif is_unknown and not all(file.header.tokens for file in ledger.files):
        why = (
            f"the newest release that kvaudit knows is {newest}. The ledger's keys may not be "
            "those of a later one."
        )
    else:
        return
    raise NotEnoughEvidence(f"--to: {why} {_START_COLD}")


def refuse_moved_adapters(ledger: LedgerEvidence, moved: Scheme) -> None:
    if lacking := ledger.lacking(moved):
        raise NotEnoughEvidence(
            f"--new-adapter-path: the ledger {lacking[0].text.label} has keys only for the paths "
            f"that its requests had. {_NO_TOKENS} Load each adapter from its old path."
        )


def require_tokens(inputs: Inputs, options: ScanOptions) -> None:
    if options.uses_model and inputs.ledger and next(inputs.requests(), None) is None:
        raise NotEnoughEvidence(
            "--model needs tokens, and a ledger has none. Pass a request log too, or run the tap "
            "with KVAUDIT_TAP_TOKENS=1"
        )


def with_unsettled(
    facts: Facts, ledger: LedgerEvidence, generations: Sequence[Scheme], block_size: int
) -> Facts:
    trials = (Trial(in_full(each), block_size, ledger.trial) for each in generations)
    unfinished = {scope for scope, _ in ledger.unfinished()}
    return replace(facts, unsettled=unsettled_groups(facts.blocks.scopes, trials, unfinished))


def notices(audit: Audit) -> Iterator[Notice]:
    if (ledger := audit.inputs.ledger) is None:
        return
    if gaps := {file.text.label: file.gaps for file in ledger.files if file.gaps}:
        text = (
            f"The ledger has a gap. Requests without a record: {sum(gaps.values()):,}, in "
            f"{listing(gaps)}. Any of them may have written any entry, so the ledger counts as "
            "incomplete, even with --trust-log. Restore the lost lines, or start again with an "
            "empty cache and an empty ledger folder."
        )
        yield Notice("ledger-gap", text, is_doubt=True)
    explanation = audit.explanation
    if unfinished := ledger.unfinished():
        collides = explanation is not None and explanation.facts.unsettled
        text = (
            f"Unfinished requests: {len(unfinished):,} (the first: {unfinished[0][1]}). The engine "
            "stopped while it served them, or is still serving them. Entries that only they wrote "
            "are unknown."
        )
        tainted = (
            " Some belong to a namespace that collides with another, and may have written any of "
            "its keys. So all entries of those namespaces count as tainted."
        )
        yield Notice("unfinished", text + tainted * bool(collides))
    if explanation:
        yield from _missing_keys(audit, ledger, explanation)
    elif len(audit.status):
        yield Notice("ledger-keys", f"Note that {_has_only(ledger.files[0])}. {_NO_TOKENS}")


def _missing_keys(audit: Audit, ledger: LedgerEvidence, known: Explanation) -> Iterator[Notice]:
    """Notices for keys that this audit needs, and that the ledgers do not have."""
    has_log = audit.evidence.requests > sum(file.requests for file in ledger.files)
    lacking = [set(ledger.lacking(scheme)) for scheme in known.generations]
    for file in ledger.files:
        has_size = file.header.tokens or file.header.block_size == known.block_size
        # A file from after an upgrade lacks the old keys, because its requests never had them.
        lacks_old = len(lacking[0]) == len(ledger.files) and not has_log
        if file.requests and (file in lacking[-1] or lacks_old or not has_size):
            wanted = known.new if file in lacking[-1] else known.old
            text = (
                f"This audit needs keys of {wanted} for blocks of {known.block_size} tokens, and "
                f"{_has_only(file)}. {_NO_TOKENS} If that file is from another cache, leave it out."
            )
            yield Notice("ledger-keys", text, is_doubt=True)
            break
    if in_full(known.old).unstable and has_log:
        text = (
            "The engine drew its root hash at random, so only a ledger can show its keys. "
            "kvaudit cannot tell which entries the log's requests wrote."
        )
        yield Notice("ledger-keys", text, is_doubt=True)
    if known.new.unstable:
        text = (
            f"This cache cannot be migrated: under {known.new}, each process draws a new root hash "
            "and cannot find the old pages. Empty the cache, and set PYTHONHASHSEED."
        )
        yield Notice("ledger-keys", text)
    if any(field for _, field in known.facts.blocks.refusals):
        text = "--adapter-path cannot add keys to a ledger. Pass it when you convert the log."
        yield Notice("ledger-keys", text)


def _has_only(file: LedgerFile) -> str:
    header = file.header
    return (
        f"the ledger {file.text.label} has only keys of {listing(header.schemes, most=9)} for "
        f"blocks of {header.block_size} tokens"
    )
