"""The header of a journal means today what it meant to the release that wrote it."""

import dataclasses
import json

import msgspec
import pytest

from kvaudit.core.findings import Finding
from kvaudit.core.results import Recomputed, ScanResult
from kvaudit.migration import journal_header
from kvaudit.migration.appliers import InPlace
from kvaudit.migration.journal import Header
from kvaudit.migration.journal_header import RunFingerprint, RunSettings, recorded_result
from kvaudit.pipeline.apply import EVIDENCE_OPTIONS
from kvaudit.pipeline.options import InvalidateOptions, MigrateOptions
from tests.migration import caches
from tests.migration.folders import fill
from tests.migration.trials import plan_of

EVIDENCE = (
    "--requests a --requests b --events c --from vllm@0.30 --block-size 16 --adapter-path sql=sql "
    "--field tokens=body.ids --skip-bad-lines --tokenizer ./tok --chat-template ./t.jinja --only m "
    "--min-coverage 0.5"
)
RELEASED_DIGESTS = {
    "migrate --to vllm@0.31": (
        "5d41cd615c890cbcc7345532c78ae4ddd5d88dd1fa6b5687784f2bc64151a31a",
        "ee223002a8a40f9f489c9ce741dd165a7a55a60a3ae47f7a91dbfab277b743f4",
    ),
    f"migrate --to vllm@0.31 {EVIDENCE} --like ./config.json --same-layout --model weights": (
        "dead5a146053e25a33fc5665b5423386e44fafee1ecce656485a4ebdb26e56d8",
        "e176c9a304febd0020ce5a75408118323665d52ac0bac6e5b347cb57c1b49a46",
    ),
    "invalidate --unknown": (
        "1d37aebc8e5e280195102098d55752e85bf383942a76baa215b19adf63aa4968",
        "318e69d321aa75da2a25ed0ab8e3949b839ae18a9037fd2c5eb1ae68c51f69b9",
    ),
    f"invalidate {EVIDENCE} --adapter sql --adapter 7 --salt-file salts --prompts logs/p": (
        "be50aa9c114a4528af52338c0b6a8fbdb4c1aaac946f1b275ae36270ccfde1db",
        "e13ea2fa57e3a3efab44c4324f0682ddfe27e49c476cab9fc56c0c9c9abc14ed",
    ),
}
"""Computed by release 81e85fb, with each file's path in place of its inode and times."""


@pytest.mark.parametrize("command", RELEASED_DIGESTS, ids=range(len(RELEASED_DIGESTS)))
def test_a_command_has_the_digests_that_the_release_gave_it(
    kvaudit, tmp_path, monkeypatch, command
):
    salts = b'tenant-a\n7\n{"tags": {"user": "b"}}\n'
    fill(tmp_path, {"cache/page": b"", "weights/w": b"", "sql/a": b"", "salts": salts})
    seen = []

    def resume(applier):
        seen.append(applier.fingerprint)
        raise SystemExit(0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(journal_header, "_version_of_file", str)
    monkeypatch.setattr(InPlace, "resume", resume)
    kvaudit(*command.split(), "cache", "--in-place")
    header = Header(*RELEASED_DIGESTS[command], report={})
    assert [(each.same_command(header), each.same_inputs(header)) for each in seen] == [
        (True, True)
    ]


def test_every_option_that_decides_a_result_is_in_the_digests():
    """Otherwise a run with another value of a new option would pass for done already."""
    in_intent = {"adapters", "unknown"}
    immaterial = {
        "require",
        "target",
        "out",
        "in_place",
        "dry_run",
        "trust_log",
        "entries",
        "reveal",
    }
    immaterial |= {"pictures", "jobs", "executor", "scheduler", "device", "receipt"}
    immaterial |= {"journal", "rate"}
    options = _names(MigrateOptions) | _names(InvalidateOptions)
    assert options - in_intent - immaterial == {*_names(RunSettings), *EVIDENCE_OPTIONS}


def test_a_result_comes_back_from_the_header_as_it_went_in(cache):
    _, result = plan_of(caches.migrated_store(cache))
    result = dataclasses.replace(
        result,
        written=result.target,
        in_place=True,
        doubts=("not UTF-8: \udcff",),
        notes=("a note",),
        can_migrate=False,
        unattributed=3,
        recomputed=Recomputed("a-model", 2, 1, {"a reason": 4}),
        obstacles=("an obstacle",),
        exposures=None,  # no command that writes computes them
    )
    header = RunFingerprint("migrate", RunSettings(), []).header(result, reveal=False)
    header = msgspec.convert(json.loads(json.dumps(msgspec.structs.asdict(header))), Header)
    assert result.findings
    assert recorded_result(header, result.target, reveal=False) == result
    assert _names(ScanResult) - header.report.keys() == {
        "written",
        "in_place",
        "pictures",
        "exposures",
        "inventory",
        "journal",
    }
    only_from_check = {"example", "commands", "values"}
    assert _names(Finding) - header.report["findings"][0].keys() == only_from_check


def _names(kind):
    return {field.name for field in dataclasses.fields(kind)}
