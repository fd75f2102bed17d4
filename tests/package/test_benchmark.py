"""The benchmark compares like with like."""

import kvaudit
from benchmarks import baseline, targets, workload


def test_the_baseline_gives_every_entry_the_same_status(tmp_path):
    records = (*workload.requests(None, 20), *workload.many_namespaces(4))
    log, listing = workload.write_log(tmp_path / "log", records), tmp_path / "listing"
    targets.write_listing(listing, log)
    schemes = {"from_scheme": "vllm@0.30", "to_scheme": "vllm@0.31"}
    kvaudit.scan(listing, requests=log, entries=tmp_path / "entries", **schemes)
    ours = [line["status"] for line in workload.read_log(tmp_path / "entries")]
    assert ours == list(baseline.statuses(listing, log))
    assert set(ours) == {"sound", "shared", "tainted"}
