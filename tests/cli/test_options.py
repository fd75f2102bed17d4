"""The flags that the command line builds from the declared options."""

from pathlib import Path

import pytest
from typer.main import get_command

from kvaudit import api
from kvaudit.cli.app import app
from kvaudit.cli.options import words_to_repeat
from kvaudit.pipeline.options import MigrateOptions, VerifyOptions
from tests.report.results import scanned

COMMON = """--requests --field --skip-bad-lines --events --adapter-path --tokenizer --chat-template
--only --min-coverage --from --to --engine --block-size --entries --reveal --jobs -j --scheduler
--format --output -o"""
RELEASED = {
    "scan": "--fail-on",
    "verify": "--fail-on --model --device --sample",
    "migrate": "--out --in-place --dry-run --model --device --like --new-adapter-path "
    "--same-layout --trust-log",
    "invalidate": "--out --in-place --dry-run --adapter --salt-file --prompts --unknown",
}


@pytest.mark.parametrize("command", RELEASED)
def test_every_released_flag_remains(command):
    flags = {flag for each in get_command(app).commands[command].params for flag in each.opts}
    assert flags >= {*COMMON.split(), *RELEASED[command].split()}


def test_flags_reach_the_function_as_its_keywords(kvaudit, monkeypatch):
    calls = []
    monkeypatch.setattr(api, "scan", lambda **keywords: calls.append(keywords) or scanned())
    flags = "--requests a --requests b --field tokens=x=y -j 2 --skip-bad-lines --format html"
    assert kvaudit("scan", "store", *flags.split()).code == 0
    expected = {
        "target": Path("store"),
        "requests": (Path("a"), Path("b")),
        "events": (),
        "fields": {"tokens": "x=y"},
        "jobs": 2,
        "skip_bad_lines": True,
        "min_coverage": 0.95,
        "pictures": True,
    }
    assert {name: calls[0][name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--field tokens", "--field takes FIELD=PATH"),
        ("--adapter-path a=b --adapter-path a=c", "--adapter-path gives a twice"),
        ("--min-coverage most", "--min-coverage"),
        ("--jobs 1.5", "--jobs"),
    ],
)
def test_a_malformed_value_is_named(kvaudit, flags, cause):
    run = kvaudit("scan", "store", *flags.split())
    assert (run.code, cause in run.err) == (2, True)


def test_a_suggested_migration_repeats_only_the_evidence_and_settings():
    evidence = {"requests": ("a", "b"), "fields": {"salt": "x"}, "skip_bad_lines": True}
    repeated = "--requests a --requests b --field salt=x --skip-bad-lines"
    verify = VerifyOptions("store", model="m", sample=2, entries="e", reveal=True, **evidence)
    migrate = MigrateOptions(
        "store", to_scheme="new", dry_run=True, trust_log=True, same_layout=True, **evidence
    )
    assert " ".join(words_to_repeat(verify)) == f"{repeated} --model m"
    assert " ".join(words_to_repeat(migrate)) == f"{repeated} --to new --same-layout"
