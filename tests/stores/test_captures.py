"""Each captured store against what its engine really did."""

import pytest

from kvaudit.engines.catalog import scheme_label
from tests.captures import CAPTURES, read_lines, store_and_log, truth
from tests.stores.support import having, names_in, plan, write_store

STORES = sorted(
    path.name for pattern in ("sglang-*-file", "lmcache-*") for path in CAPTURES.glob(pattern)
)
UPGRADED = "sglang-0.5.19-then-0.5.23-file"
ONLY_READ = "0.5.17", "0.5.23", "1.0.1"
"""The SGLang captures in which no request wrote a page on top of a foreign one."""
NO_SALT_SENT = "lmcache-0.5.7-l2-trtllm"
EXAMPLE = "vllm-0.35-example-connector"


def accused(report):
    """The requests, counted from 0, that a collision names."""
    return {
        int(location.rpartition(":")[2]) - 1
        for finding in report["findings"]
        if finding["rule"] == "namespace-collision"
        for location in finding["locations"]
    }


@pytest.mark.parametrize("capture", STORES)
def test_what_was_served_across_namespaces_is_found(kvaudit, tmp_path, capture):
    facts = truth(capture)
    scheme = facts["scheme"].split(":")[0]
    run, lines = plan(kvaudit, tmp_path, *store_and_log(capture))

    assert (run.code, run.json["block_size"]) == (1, facts["parameters"]["block_size"])
    assert run.json["to" if capture == UPGRADED else "from"].split(":")[0] == scheme
    assert lines.keys() == names_in(CAPTURES / capture / "store")
    assert not having("unknown", lines) | having("damaged", lines)
    if capture != NO_SALT_SENT:  # its finding is a dropped field, and names the salted side alone
        assert set(facts["cross_namespace_hits"]) <= accused(run.json)
    foreign = {name for request in facts["requests"] for name in request["foreign_files"]}
    assert foreign
    assert foreign <= having("shared", lines)


@pytest.mark.parametrize("capture", STORES)
def test_no_file_that_was_computed_on_a_foreign_prefix_is_sound(kvaudit, tmp_path, capture):
    facts = truth(capture)
    files = facts["files"]
    _, lines = plan(kvaudit, tmp_path, *store_and_log(capture))
    assert files.keys() == lines.keys()
    poisoned = {
        name for name, file in files.items() if file["request"] in facts["cross_namespace_hits"]
    }
    assert poisoned or capture in (UPGRADED, *(f"sglang-{r}-file" for r in ONLY_READ))
    assert not poisoned & having("sound", lines)


@pytest.mark.parametrize("capture", ["sglang-0.5.23-file", "lmcache-0.5.6-l2"])
def test_requests_that_met_no_other_namespace_have_no_collision(kvaudit, tmp_path, capture):
    store, _, log = store_and_log(capture)
    tenants = [r for r in read_lines(log) if not (r["lora_name"] or r["extra_key"])]
    _, evidence = write_store(tmp_path, {}, tenants)
    report = kvaudit("scan", store, *evidence, "--from", truth(capture)["scheme"], "--format=json")
    # The adapters' pages are there too, and one tenant's prompt without its salt matches them.
    assert {finding["rule"] for finding in report.json["findings"]} <= {"field-dropped"}
    assert report.json["entries"]["sound"] > 10


def test_an_upgraded_store_still_serves_tenants_pages_until_it_is_migrated(kvaudit, tmp_path):
    assert (
        "of the unsafe entries to the base model" in kvaudit("scan", *store_and_log(UPGRADED)).words
    )

    options = "--to", "sglang@0.5.23", "--trust-log", "--out", tmp_path / "new"
    assert kvaudit("migrate", *store_and_log(UPGRADED), *options).code == 0

    served = {name for request in truth(UPGRADED)["requests"] for name in request["foreign_files"]}
    assert served <= names_in(CAPTURES / UPGRADED / "store")
    assert not served & names_in(tmp_path / "new")


def test_a_store_whose_names_all_change_is_not_said_to_be_served_still(kvaudit):
    assert "still serve" not in kvaudit("scan", *store_and_log("lmcache-0.4.3-l2")).words


@pytest.mark.parametrize(
    ("capture", "scheme", "field"),
    [
        ("sglang-0.5.19-file", "sglang-0.5.20", "salt"),
        ("lmcache-0.4.3-l2", "lmcache-mp-0.4.7", "salt"),
        ("lmcache-0.3.15-fs-sha256_cbor", "lmcache-0.4.6", "tags"),
    ],
)
def test_the_report_says_what_an_upgrade_leaves_and_what_fixes_it(kvaudit, capture, scheme, field):
    advice = f"Upgrading to {scheme_label(scheme)} does not fix it. Give each of them its own"
    assert f"{advice} {field}" in kvaudit("scan", *store_and_log(capture)).words


def test_the_example_connector_s_folders(kvaudit, tmp_path):
    facts = truth(EXAMPLE)
    run, lines = plan(kvaudit, tmp_path, *store_and_log(EXAMPLE))

    assert (run.code, run.json["from"], run.json["block_size"]) == (1, "vllm-example", 16)
    assert len(lines) == facts["store"]["files"]
    assert {line["key"] for line in lines.values()} == facts["store"]["folder_writers"].keys()
    assert set(facts["cross_namespace_requests"]) <= accused(run.json)
    served = {request["folder"] for request in facts["requests"] if request["foreign_blocks"]}
    assert served == {lines[name]["key"] for name in having("shared", lines)}
