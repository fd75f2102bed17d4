"""Each case builds its input, runs the real command, and yields rows of the table."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

from benchmarks import bare_loops, baseline, limits, targets, workload
from benchmarks.measure import Run, best, cpu_seconds, in_turns, kvaudit, run
from tests.remote import servers

Row = tuple[str, str, str]
"""What, kvaudit's figure, and what to compare it with."""

UPGRADE = "--from", "vllm@0.30", "--to", "vllm@0.31"
FIXTURE = Path(__file__).parents[1] / "fixtures/captures/vllm-0.30-store"


@dataclass(frozen=True)
class Bench:
    folder: Path
    trace: Path | None
    scale: float
    """Of every size. Less than 1 only tries the benchmark itself."""

    def count(self, full: int) -> int:
        return max(int(full * self.scale), 2)

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """Input is kept, so a second run in the same folder starts at once."""
        path = self.folder / name
        if not path.exists():
            make(draft := path.with_name(f"{name}.partial"))
            draft.rename(path)
        return path

    def log(self, requests: int) -> Path:
        records = workload.requests(self.trace, self.count(requests))
        return self.made(f"{requests}.jsonl", lambda path: workload.write_log(path, records))

    def listing(self, log: Path) -> Path:
        return self.made(f"{log.stem}.txt", lambda path: targets.write_listing(path, log))

    def scan(self, log: Path, *options: object) -> Run:
        return kvaudit("scan", self.listing(log), "--requests", log, *UPGRADE, *options)


def against_baseline(bench: Bench, requests: int, times: int) -> Iterator[Row]:
    log = bench.log(requests)
    listing = bench.listing(log)
    theirs, ours, alone = in_turns(
        times,
        lambda: run(sys.executable, baseline.__file__, listing, log),
        lambda: bench.scan(log, "--format", "json"),
        lambda: bench.scan(log, "--jobs", 1),
    )
    entries = json.loads(ours.output)["entries"]
    total = entries.pop("total")
    if {status: n for status, n in entries.items() if n} != json.loads(theirs.output):
        raise SystemExit(f"kvaudit and the baseline disagree: {entries}, {theirs.output}")
    yield (
        f"`scan`, {bench.count(requests):,} requests, {total:,} entries",
        f"{ours}: {theirs.seconds / ours.seconds:.1f} times as fast",
        f"baseline: {theirs}",
    )
    yield (
        "The same with `--jobs 1`",
        str(alone),
        f"bare SHA-256: {limits.bare_sha256(log):.2f} s; "
        f"reading the files: {limits.reading([log, listing]):.2f} s",
    )


def small(bench: Bench) -> Iterator[Row]:
    yield from against_baseline(bench, 2000, times=5)
    log, ours, theirs = bench.log(2000), bench.folder / "ours", bench.folder / "theirs"
    bench.scan(log, "--entries", ours)
    run(sys.executable, baseline.__file__, bench.listing(log), log, theirs)
    if [line["status"] for line in workload.read_log(ours)] != theirs.read_text().split():
        raise SystemExit("kvaudit and the baseline give an entry different statuses")


def whole(bench: Bench) -> Iterator[Row]:
    return against_baseline(bench, workload.TRACE_REQUESTS, times=2)


def ledger(bench: Bench) -> Iterator[Row]:
    log = bench.log(2000)
    convert = "ledger", "vllm@0.30", "--requests", log, "--block-size", 16, "-o"
    converted = bench.made("2000.ledger", lambda path: kvaudit(*convert, path))
    scan = "scan", bench.listing(log), "--format", "json", "--requests"
    ours, theirs = in_turns(3, lambda: kvaudit(*scan, converted), lambda: kvaudit(*scan, log))
    if json.loads(ours.output)["entries"] != json.loads(theirs.output)["entries"]:
        raise SystemExit("the ledger and its log give different statuses")
    blocks = sum(len(record["tokens"]) // 16 for record in workload.read_log(log))
    sizes = [f"{path.stat().st_size / blocks:.0f} bytes a block" for path in (converted, log)]
    yield "`scan`, with a ledger", f"{ours}; {sizes[0]}", f"its log: {theirs}; {sizes[1]}"


def scaling(bench: Bench) -> Iterator[Row]:
    log = bench.log(1200)
    once, tenfold = bench.scan(log), bench.scan(bench.log(12000))
    ratio = tenfold.seconds / once.seconds
    yield "Ten times the requests", f"{tenfold}: {ratio:.1f} times the time", f"1,200: {once}"
    records = chain.from_iterable(map(workload.read_log, repeat(log, 10)))
    again = bench.made("repeated.jsonl", lambda path: workload.write_log(path, records))
    repeated = kvaudit("scan", bench.listing(log), "--requests", again, *UPGRADE)
    yield "The same log ten times over", str(repeated), f"once: {once}"


def shapes(bench: Bench) -> Iterator[Row]:
    for what, make, size in (
        ("{:,} namespaces on one system prompt", workload.many_namespaces, 10_000),
        ("One chain of {:,} tokens", workload.one_chain, 1_000_000),
    ):
        runs = []
        for count in (bench.count(size), bench.count(4 * size)):
            log = workload.write_log(bench.folder / f"{make.__name__}-{count}.jsonl", make(count))
            runs.append(bench.scan(log))
        report = f"{runs[0]}; a report of {runs[0].output.count(chr(10))} lines"
        yield what.format(bench.count(size)), report, f"four times as many: {runs[1]}"


def tenants(bench: Bench) -> Iterator[Row]:
    def commands(count: int) -> dict[str, tuple[object, ...]]:
        requests = list(workload.many_namespaces(count))
        log = bench.made(f"tenants-{count}.jsonl", lambda path: workload.write_log(path, requests))
        events = bench.made(
            f"tenants-{count}.events", lambda path: targets.write_events(path, log, sys.maxsize)
        )
        salts = bench.folder / f"tenants-{count}.salts"
        salts.write_text("".join(f"{each['salt']}\n" for each in requests if "salt" in each))
        removal = "invalidate", bench.listing(log), "--salt-file", salts, "--dry-run"
        return {
            "`scan`, events with a log": ("scan", events, "--requests", log),
            "`invalidate`, every salt in `--salt-file`": (*removal, "--requests", log),
        }

    few, many = bench.count(500), bench.count(5000)
    for (what, less), more in zip(commands(few).items(), commands(many).values(), strict=True):
        small, large = (min(cpu_seconds(*each) for _ in range(2)) for each in (less, more))
        yield (
            f"{what}, {many:,} namespaces",
            f"{large:.2f} s of CPU: {large / small:.1f} times",
            f"{few:,} namespaces: {small:.2f} s",
        )


def records(bench: Bench) -> Iterator[Row]:
    log, blocks = bench.log(2000), bench.count(1_000_000)
    snapshot = bench.made("index", lambda path: targets.write_snapshot(path, log, blocks, 64))
    yield (
        f"`scan`, a TensorRT-LLM snapshot of {blocks:,} blocks",
        str(kvaudit("scan", snapshot)),
        "",
    )
    events = bench.made("events", lambda path: targets.write_events(path, log, blocks))
    yield f"`scan`, vLLM's events for {blocks:,} blocks", str(kvaudit("scan", events)), ""


def folder(bench: Bench) -> Iterator[Row]:
    log, files = bench.log(2000), bench.count(1_000_000)
    store = bench.made("store", lambda path: targets.write_folder(path, log, files))
    evidence = store, "--requests", log, *UPGRADE
    scanned, listed = in_turns(
        2, lambda: kvaudit("scan", *evidence), lambda: run("du", "-s", store)
    )
    yield (
        f"`scan`, a folder of {files:,} files",
        f"{scanned}: {scanned.seconds / listed.seconds:.1f} times `du`",
        f"`du`: {listed.seconds:.2f} s",
    )
    migrated = _writing(
        bench, lambda out: kvaudit("migrate", *evidence, "--trust-log", "--out", out)
    )
    linked = _writing(bench, lambda out: run("cp", "-al", store, out))
    ratio = (migrated.seconds - scanned.seconds) / linked.seconds
    yield (
        "`migrate --out`, that folder",
        f"{migrated}: {ratio:.1f} times `cp -al`, beyond the scan",
        f"`cp -al`: {linked.seconds:.2f} s",
    )


def pages(bench: Bench) -> Iterator[Row]:
    count = bench.count(4096)
    # Chains of 64 blocks, so that each shard of 128 pages loses two.
    records = workload.unrelated(count // 64 + 1, 1024)
    log = workload.write_log(bench.folder / "unrelated.jsonl", records)
    snapshot = bench.made("pages", lambda path: targets.write_snapshot(path, log, count, 2 << 20))
    shards, size = list(snapshot.glob("*.safetensors")), f"{count * 2 / 1024:.0f} GiB"
    scanned, verified = (best(3, lambda c=c: kvaudit(c, snapshot)) for c in ("scan", "verify"))
    read = min(limits.reading(shards) for _ in range(2))  # last, when the page cache is warm
    yield (
        f"`verify`, {size} of pages in the page cache",
        str(verified),
        f"`scan`: {scanned.seconds:.2f} s; reading: {read:.2f} s",
    )
    upgrade = "migrate", snapshot, "--to", "trtllm-v2-scope", "--out"
    script = 'cp -r --reflink=never "$0" "$1" && sync -f "$1"'
    rewritten, copied = in_turns(
        2,
        lambda: _writing(bench, lambda out: kvaudit(*upgrade, out)),
        lambda: _writing(bench, lambda out: run("sh", "-c", script, snapshot, out)),
    )
    yield (
        "`migrate --out`, rewriting every shard",
        f"{rewritten}: {copied.seconds / rewritten.seconds:.0%} of the speed of copying",
        f"`cp` and `sync`: {copied.seconds:.2f} s",
    )


def redis(bench: Bench) -> Iterator[Row]:
    with servers.plain_redis() as store:
        yield _in_server(bench, store, bench.count(1_000_000), "Redis keys")


def s3(bench: Bench) -> Iterator[Row]:
    with servers.plain_s3() as store:
        yield _in_server(bench, store, bench.count(20_000), "S3 objects")


def _in_server(bench: Bench, store: servers.Store, count: int, what: str) -> Row:
    """Every object is renamed, as from LMCache 0.4.3 to 0.5.6."""
    log = bench.folder / "chunks.jsonl"
    workload.write_log(log, workload.unrelated(-(-count // 100), 1600))
    names = list(targets.l2_names(log))
    os.environ |= store.env
    upgrade = "--from", "lmcache-mp@0.4.3", "--to", "lmcache-mp@0.5.6", "--engine", "none"
    options = *upgrade, "--trust-log", "--in-place", "--journal", bench.folder / "journals"

    store.load({name: os.urandom(512) for name in names})
    ours = kvaudit("migrate", store.url, "--requests", log, *options)
    same, least = (
        run(sys.executable, bare_loops.__file__, store.url, n) for n in ("same", "least")
    )
    if sum("@0@0@0@" in name for name in set(store.names())) != len(names):
        raise SystemExit(f"not all {what} were renamed three times")
    return (
        f"`migrate --in-place`, {len(names):,} {what}",
        f"{ours}: {ours.seconds / same.seconds:.2f} times the loop, with the audit",
        f"a bare loop of the same operations: {same.seconds:.2f} s; "
        f"one that only lists and renames: {least.seconds:.2f} s",
    )


def start(bench: Bench) -> Iterator[Row]:
    python = best(5, lambda: run(sys.executable, "-c", ""))
    yield (
        "`--help`",
        f"{best(5, lambda: kvaudit('--help')).seconds:.2f} s",
        f"Python alone: {python.seconds:.2f} s",
    )
    scan = "scan", FIXTURE / "store", "--requests", FIXTURE / "requests.jsonl"
    yield "`scan`, a fixture", f"{best(5, lambda: kvaudit(*scan)).seconds:.2f} s", ""


def _writing(bench: Bench, write: Callable[[Path], Run]) -> Run:
    """No run pays for the writes of the one before."""
    out = bench.folder / "out"
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    try:
        return write(out)
    finally:
        shutil.rmtree(out, ignore_errors=True)


CASES = {
    case.__name__: case
    for case in (
        *(small, whole, ledger, scaling, shapes, tenants, records, folder, pages),
        *(redis, s3, start),
    )
}
