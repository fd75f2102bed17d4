"""A journal that is old, damaged or edited."""

import json
import os
import random
import shutil
import tarfile

import pytest
import xxhash

from tests.captures import CAPTURES, FIXTURES
from tests.migration import caches
from tests.migration.caches import SALTS, interrupted_in, phases, visible
from tests.migration.folders import fill, state
from tests.migration.power import picture


class Edited:
    """A half-migrated cache, beside a folder that nothing may reach."""

    def __init__(self, kvaudit, scratch, make=caches.migrated_store):
        self._kvaudit, self._scratch, self.cache = kvaudit, scratch, scratch / "cache"
        self.outside = fill(scratch / "outside", {"file": b"1", "0/0": b"2"})
        self.command = *make(self.cache), "--in-place"
        with interrupted_in("withdrawing", self.cache):
            kvaudit(*self.command)
        self.run = self.cache / ".kvaudit/0001.withdrawing"
        self.journal = self.run / "journal"
        self.lines = [json.loads(line) for line in self.journal.read_text().splitlines()[:-1]]

    def seal(self, lines):
        text = "".join(json.dumps(line) + "\n" for line in lines).encode()
        self.journal.write_bytes(
            text + b'{"end": "%s"}\n' % xxhash.xxh3_128_hexdigest(text).encode()
        )

    def is_refused(self, cause, code=2):
        before = state(self._scratch)
        for run in (self._kvaudit(*self.command), self._kvaudit("rollback", self.cache)):
            assert (run.code, state(self._scratch)) == (code, before)
            assert cause in run.err
        return True


@pytest.fixture
def edited(kvaudit, scratch):
    return Edited(kvaudit, scratch)


def test_a_journal_that_is_sealed_again_is_accepted(kvaudit, edited):
    edited.seal(edited.lines)
    assert (kvaudit(*edited.command).code, phases(edited.cache)) == (0, ["done"])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: b"", "journal:1: the journal is cut short"),
        (lambda text: text[: text.rindex(b'{"end"')], "journal:4: the journal is cut short"),
        (lambda text: text[:-60], "journal:3: not valid JSON"),
        (lambda text: text.replace(b".bin", b".bim", 1), "its checksum is wrong"),
        (lambda text: text + b"\n", "its checksum is wrong"),
        (lambda text: text.replace(b'"version":1', b'"version":2'), "version 1 only; upgrade"),
        (lambda text: b"[]\n", "not a kvaudit journal"),
    ],
)
def test_a_damaged_journal_is_refused(edited, damage, cause):
    edited.journal.write_bytes(damage(edited.journal.read_bytes()))
    assert edited.is_refused(cause)


@pytest.mark.parametrize(
    "name", ["../outside/file", "{outside}/file", "a/../../outside/file", ".kvaudit/x", "a\0"]
)
def test_no_name_leads_out_of_the_cache(edited, name):
    header, folders, items = edited.lines
    name = name.format(outside=edited.outside)
    for extra in (
        {"items": [[name, None, None]]},
        {"items": [[None, name, None]]},
        {"folders": [[name, *folders["folders"][0][1:]]]},
    ):
        edited.seal([header, folders, items, extra])
        assert edited.is_refused("not a plain path")


@pytest.mark.parametrize(
    ("part", "cause", "code"),
    [
        (".kvaudit", "is not a folder, and kvaudit needs", 2),
        (".kvaudit/*", "is not a run that kvaudit wrote", 2),
        (".kvaudit/*/journal", "journal: cannot be read", 2),
        (".kvaudit/*/0", "where there is a link or a file", 4),
        ("*_r0", "where there is a link or a file", 4),
    ],
)
def test_no_link_leads_out_of_the_cache(edited, part, cause, code):
    (path,) = edited.cache.glob(part)
    path.symlink_to(path.rename(edited.outside / "moved"))
    assert edited.is_refused(cause, code)


def test_no_link_can_be_moved_into_a_folders_place(kvaudit, edited):
    fill(edited.cache, {"folder/file": b"1", "page": b"2"})
    (edited.cache / "link").symlink_to(edited.outside)
    moves = [("folder/file", None), ("folder", None), ("link", "folder"), ("page", "folder/page")]
    edited.seal([edited.lines[0], {"items": [[None, "x", None]] * 9 + [[*m, None] for m in moves]}])
    before = state(edited.outside)
    assert kvaudit(*edited.command).code == 0
    assert state(edited.outside) == before


def test_a_purge_needs_no_journal_and_follows_no_link(kvaudit, edited):
    kvaudit(*edited.command)
    done, before = edited.run.with_suffix(".done"), state(edited.outside)
    (done / "journal").write_bytes(b"damaged")
    (done / "1").symlink_to(edited.outside)
    assert kvaudit("purge", edited.cache).code == 0
    assert (picture(edited.cache), state(edited.outside)) == (visible(edited.cache), before)


VALUES = [None, True, -1, 0, 2**32, 2**63, 10**30, 0.5, [], {}, [[]], "x" * 300, "\ud800", "a\nb"]
VALUES += ["", ".", "..", "/", "../outside/file", ".kvaudit", "new/name", SALTS[0]]


def mutated(value, chance):
    if not (isinstance(value, list | dict) and value) or chance.random() < 0.08:
        return chance.choice(VALUES)
    copy, key = (
        value.copy(),
        chance.choice(range(len(value)) if isinstance(value, list) else [*value]),
    )
    if chance.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutated(value[key], chance)
    return copy


@pytest.mark.parametrize("edits", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_any_edit_gives_a_result_or_a_clean_refusal(kvaudit, scratch, edits):
    edited = Edited(kvaudit, scratch, caches.salted_store)
    pristine = shutil.copytree(edited.cache, scratch / "pristine")
    text, outside, codes = edited.journal.read_bytes(), state(edited.outside), set()
    for seed in range(edits):
        chance = random.Random(seed)
        if seed % 4:
            lines, line = edited.lines.copy(), chance.choice([0, 0, 1, 2])
            lines[line] = mutated(lines[line], chance)
            edited.seal(lines)
        else:
            place = chance.randrange(len(text))
            edited.journal.write_bytes(text[:place] + chance.randbytes(2) + text[place + 1 :])
        run = kvaudit(*chance.choice([edited.command, ("rollback", edited.cache)]))
        assert run.code in (0, 2, 3, 4), seed
        assert "internal error" not in run.err, seed
        assert SALTS[1] not in run.words, seed
        assert seed % 4 or (run.code, phases(edited.cache)) == (2, ["withdrawing"])
        codes.add(run.code)
        if run.code != 2 or phases(edited.cache) != ["withdrawing"]:
            shutil.rmtree(edited.cache)
            shutil.copytree(pristine, edited.cache)
    assert {0, 2} <= codes
    assert state(edited.outside) == outside
    assert sorted(os.listdir(scratch)) == ["cache", "outside", "pristine", "salts.txt"]


def unpacked(folder):
    """`tarfile` rounds times to a float, and a journal knows its files by the nanosecond."""
    with tarfile.open(FIXTURES / "journals/version-1.tar.gz") as archive:
        for member in archive:
            path = folder / member.name
            if member.isdir():
                path.mkdir()
            else:
                path.write_bytes(archive.extractfile(member).read())
                os.utime(path, ns=(0, int(member.pax_headers["mtime"].replace(".", ""))))
            path.chmod(member.mode)


@pytest.mark.parametrize("stage", ["interrupted", "finished"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("snapshot", ("--to", "trtllm-v2-scope")),
        ("store", ("--to", "vllm-0.31", "--requests", CAPTURES / "vllm-0.30-store/requests.jsonl")),
    ],
)
def test_a_journal_of_version_1_still_finishes_and_rolls_back(
    kvaudit, scratch, kind, options, stage
):
    unpacked(scratch)
    cache = scratch / kind / stage
    spare = shutil.copytree(cache, scratch / "spare")
    run = kvaudit("migrate", cache, *options, "--trust-log", "--in-place")
    assert (run.code, phases(cache)) == (0, ["done"])
    assert visible(cache) == visible(scratch / kind / "finished")
    for each in (cache, spare):
        assert kvaudit("rollback", each).code == 0
        assert picture(each) == picture(scratch / kind / "original")
