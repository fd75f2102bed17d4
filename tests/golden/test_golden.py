"""The output of real commands on every capture, word for word.

After a change that is meant to alter it, run with KVAUDIT_UPDATE_GOLDEN=1 and read the diff.
"""

import hashlib
import html
import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.captures import CAPTURES, FIXTURES, read_lines

GOLDEN = Path(__file__).parent
FORMATS = "text", "json", "sarif", "junit", "html"
STORES = sorted(CAPTURES.glob("*/store"))
SNAPSHOTS = sorted(path.parent for path in FIXTURES.glob("snapshots/*/manifest.json"))
STREAMS = sorted([*CAPTURES.glob("*/*.msgpack"), *CAPTURES.glob("trtllm-*/*.*.json")])
TIME = r"\d{4}-\d\d-\d\d[T ][\d:]+"
POISONED = "captures/vllm-0.30-store/store --requests captures/vllm-0.30-store/requests.jsonl"
REPORTS = {
    "scan-store": f"scan {POISONED}",
    "scan-snapshot": "scan snapshots/untagged",
    "scan-without-evidence": "scan captures/sglang-0.5.19-file/store",
    "scan-lmcache": "scan captures/vllm-0.30-lmcache-0.5.6-l2/store --requests "
    "captures/vllm-0.30-lmcache-0.5.6-l2/requests.jsonl",
    "migrate": f"migrate {POISONED} --to vllm@0.31 --trust-log --out out",
    "invalidate": f"invalidate {POISONED} --adapter acme --dry-run",
    "check": "check vllm@0.30",
}


@pytest.fixture
def transcript(kvaudit, tmp_path, monkeypatch, no_syncs):
    """Runs commands beside the fixtures, and gives all that they printed and wrote."""
    for folder in "captures", "snapshots":
        (tmp_path / folder).symlink_to(FIXTURES / folder)
    monkeypatch.chdir(tmp_path)

    def run(command):
        done = kvaudit(*shlex.split(command))
        # The files' times are those of the checkout.
        said = re.sub(
            rf"(Written\D*|(?:old|new)est\D*){TIME}(?: to .*?(?= UTC))?", r"\1TIME", done.out
        )
        lines = [f"$ kvaudit {command}", f"exit {done.code}", printed(said)]
        if not done.out.startswith(("{", "<")):  # else it repeats the report's notes
            lines.append(done.err.rstrip())
        if (entries := Path("entries.jsonl")).exists():
            lines += (" ".join(map(str, line.values())) for line in read_lines(entries))
            entries.unlink()
        if (out := Path("out")).exists():
            files = sorted(path for path in out.rglob("*") if path.is_file())
            lines += (f"{path} {hashlib.sha256(path.read_bytes()).hexdigest()}" for path in files)
            out.rename(f"out-{len(os.listdir())}")
        return re.sub(r"([0-9a-f]{8})[0-9a-f]{56}", r"\1~", "\n".join(filter(None, lines)))

    return run


def printed(text):
    """JSON with a line for each field or item. Of a page, only its words, without its date."""
    if text.startswith("<!DOCTYPE html>"):
        words = re.sub(r"(?s)<style>.*?</style>|<time>.*?</time>|<[^>]*>", " ", text)
        return "\n".join(re.findall(r"\S.{0,99}(?: |$)", " ".join(html.unescape(words).split())))
    if not text.startswith("{"):
        return text.rstrip()
    document = json.loads(text)
    for run in document.pop("runs", ()):
        del run["tool"]  # the rules' guides, which tests/report/test_rules.py covers
        document |= run
    items = ((name, v if isinstance(v, list) else [v]) for name, v in document.items())
    return "\n".join(f"{name}: {json.dumps(each)}" for name, values in items for each in values)


def check(name, sections):
    path, text = GOLDEN / f"{name}.txt", "\n\n".join(sections) + "\n"
    if os.environ.get("KVAUDIT_UPDATE_GOLDEN"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert text == path.read_text()


def with_log(target):
    log = target.with_name("requests.jsonl")
    if not log.exists():
        log = target.with_name(f"{target.name}.requests.jsonl")
    return f"{target.relative_to(FIXTURES)} --requests {log.relative_to(FIXTURES)}"


def name_of(target):
    name = target.name if target in SNAPSHOTS else f"{target.parent.name}.{target.name}"
    return name.removesuffix(".json").removesuffix(".msgpack")


@pytest.mark.parametrize("target", [*STORES, *SNAPSHOTS], ids=name_of)
def test_a_cache(transcript, target):
    scan = transcript(f"scan {with_log(target)} --format json --entries entries.jsonl")
    old, new = (json.loads(re.search(rf"(?m)^{f}: (.*)", scan)[1]) for f in ("from", "to"))
    migrate = transcript(
        f"migrate {with_log(target)} --from {old} --to {new} --trust-log --out out"
    )
    check(f"caches/{name_of(target)}", [scan, migrate])


@pytest.mark.parametrize("target", STREAMS, ids=name_of)
def test_an_event_stream(transcript, target):
    alone = transcript(f"scan {target.relative_to(FIXTURES)} --format json")
    logged = transcript(f"scan {with_log(target)} --format json --entries entries.jsonl")
    check(f"streams/{name_of(target)}", [alone, logged])


@pytest.mark.parametrize("name", REPORTS)
def test_every_format(transcript, name):
    check(f"reports/{name}", [transcript(f"{REPORTS[name]} --format {each}") for each in FORMATS])


def test_the_list_of_schemes(transcript):
    check("reports/schemes", [transcript("schemes"), transcript("schemes --format json")])
