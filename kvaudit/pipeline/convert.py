"""`kvaudit ledger`: turns a request log into a ledger, so that its prompts can be deleted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.records import Releases
from kvaudit.core.request import Serving
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import generations_in, get_engine, get_scheme, lineage, newest
from kvaudit.evidence.ledger.key import KEY_VARIABLE, Key, is_key_file, key_paths
from kvaudit.evidence.ledger.lines import Encoder, Header, numbered
from kvaudit.files.errors import reporting_disk_errors
from kvaudit.files.output import check_output, write_output
from kvaudit.pipeline.audit import Audit
from kvaudit.pipeline.detect import detect
from kvaudit.pipeline.judge import judge
from kvaudit.pipeline.open import open_inputs, start
from kvaudit.pipeline.options import LedgerOptions, ScanOptions, paths
from kvaudit.stores.target import Depth


@dataclass(frozen=True)
class LedgerResult:
    requests: int
    schemes: tuple[str, ...]
    """The schemes that the ledger has keys of. It can be migrated to no other."""
    key: Path
    notes: tuple[str, ...]


def convert(options: LedgerOptions) -> LedgerResult:
    output, schemes = Path(options.output), _schemes(options.scheme)
    check_output(output, paths(options.requests))
    if is_key_file(str(output)):
        raise InputError(f"{output} is the name of a ledger's key. Name another file")
    (key_path,) = key_paths([output.parent])
    if key_path.parent in (Path("/dev"), Path("/dev/fd")):
        raise InputError(f"{output} has no folder for a key. Name a key file in {KEY_VARIABLE}")
    audit = _audit_alone(options, schemes)
    with reporting_disk_errors(output.parent, "The ledger's key could not be written."):
        key = Key.for_writing(output.parent)
    labels, count = tuple(scheme.key_label for scheme in schemes), audit.evidence.requests
    secrets = {secret for scope in audit.evidence.logged for secret in scope.secrets}

    def lines() -> Iterator[bytes]:
        storage = _storage_schemes(schemes[0])
        tried = tuple(scheme.key_label for scheme in storage)
        yield Header(labels, options.block_size, key.id, count, also_tried=tried).line()
        encoder, n = Encoder(key, schemes, options.block_size, storage), 0
        requests = tracked(audit.inputs.log.requests(), Stage("Writing", "requests", count))
        for n, request in enumerate(requests, 1):
            # A gateway may use one request's salt as the label or the id of another.
            shown = Serving._make(None if each in secrets else each for each in request.serving)
            yield numbered(n, encoder.converted(replace(request, serving=shown)))
        if n != count:
            raise InputError("the log changed while kvaudit read it. Convert a copy of it")

    write_output(output, lines(), private=True)
    notes = tuple(notice.text for notice in audit.notices)
    return LedgerResult(count, labels, key_path, notes)


def _schemes(spec: str) -> list[Scheme]:
    """The scheme, and each later generation."""
    oldest = get_scheme(spec)
    if oldest.behind:
        raise InputError(
            f"{oldest.name} spells salts in its file names, and a ledger holds no salt. "
            "Keep the log for this store"
        )
    if oldest.unstable:
        raise InputError(f"{oldest} has no fixed keys: {oldest.unstable}")
    line = lineage(oldest)
    later = dict.fromkeys([*line[line.index(oldest) :], newest(oldest)])
    return [scheme for scheme in later if not scheme.unstable]


def _storage_schemes(events: Scheme) -> list[Scheme]:
    """A scan of an event stream also looks for collisions under these."""
    if events.kind != "event" or not get_engine(events.engine).one_manager:
        return []
    names = generations_in(events.engine, "storage", Releases())
    return [get_scheme(name, inherit=events) for name in names]


def _audit_alone(options: LedgerOptions, schemes: list[Scheme]) -> Audit:
    """Audits the log without a cache. Once the log is gone, no option could settle a doubt."""
    alone = ScanOptions(
        requests=options.requests,
        fields=options.fields,
        adapter_paths=options.adapter_paths,
        from_scheme=options.scheme,
        to_scheme=str(schemes[-1]),
        block_size=options.block_size,
    )
    with start(alone) as workers:
        (inputs,) = open_inputs(alone, workers, Depth.NAMES)
        for file in inputs.ledger.files if inputs.ledger else ():
            if not file.header.tokens or file.unfinished or file.unconfirmed:
                raise InputError(f"{file.text.label} is a ledger, and lacks some requests' tokens")
        audit = judge(detect([inputs], alone), alone)
    doubts = [notice.text for notice in audit.notices if notice.is_doubt]
    if doubts or not audit.evidence.requests:
        reasons = doubts or ["The log has no request."]
        raise NotEnoughEvidence("\n".join(["no ledger was written.", *reasons]))
    return audit
