import itertools
import json
import re

import numpy as np
import pytest

from kvaudit import check
from kvaudit.report import html, junit, sarif, text
from kvaudit.report import json as json_report
from kvaudit.report.common import Run
from kvaudit.testing import assert_digest_sound
from tests.probes import digests

BLIND = "content-blind"
FAULTS = {
    "encode": [],
    "pictures_alone": [],
    "text_as_bytes": [],
    "hashes_side_by_side": [],
    "as_json": [],
    "no_shape": [f"{BLIND} shape"],
    "no_dtype": [f"{BLIND} dtype"],
    "neither_shape_nor_dtype": [f"{BLIND} dtype", f"{BLIND} shape"],
    "shape_run_together": [f"{BLIND} shape"],
    "shortened_by_repr": [f"{BLIND} content"],
    "first_megabyte": [f"{BLIND} content"],
    "joined_by_a_separator_of_its_own": [f"{BLIND} boundary"],
    "concatenated_frames": [f"{BLIND} boundary"],
    "names_joined_by_slashes": [f"{BLIND} nesting"],
    "sorted_items": ["order-blind list-order"],
    "names_as_given": ["order-sensitive dict-order"],
    "items_xored": ["weak-key id"],
    "short_for_arrays": ["weak-key id"],
    "salted_by_the_process": ["unstable-key id"],
}
SAMPLE = {"neither_shape_nor_dtype", "sorted_items", "items_xored"}
"""The others are slow tests."""
FILE = digests.__file__


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in SAMPLE else pytest.mark.slow) for n in FAULTS]
)
def test_exactly_these_faults_with_values_that_show_them(name):
    function = getattr(digests, name)
    result = check(digest=function)
    found = sorted(f"{each.rule} {each.fields[0]}" for each in result.findings)
    assert (found, result.doubts) == (FAULTS[name], ())
    for finding in result.findings:
        if finding.fields != ("id",):
            first, second = (function(eval(value, {"np": np})) for value in finding.values)
            assert (first == second) == (finding.rule != "order-sensitive")


def test_kinds_that_it_refuses_are_untested_and_the_rest_passes():
    result = assert_digest_sound(digests.text_as_bytes)
    assert set(result.table["bytes"].values()) == {"pass"}
    assert set(result.table["arrays"].values()) == {"untested"}
    assert any(line.startswith("Arrays") and "not a file" in line for line in result.untested)
    assert "b'1' and '1' get one id" in result.notes[0]


def test_the_assertion_shows_the_values():
    with pytest.raises(AssertionError, match=r"\['a<frame>b', 'c'\]"):
        assert_digest_sound(digests.joined_by_a_separator_of_its_own)


def test_an_id_that_changes_with_each_call_ends_the_probes():
    count = itertools.count()
    result = check(digest=lambda value: next(count))
    assert ([each.rule for each in result.findings], len(result.doubts)) == (["unstable-key"], 1)


@pytest.mark.parametrize("body", ["raise KeyError(1)", "return None"])
def test_a_function_that_takes_nothing_is_no_pass(kvaudit, tmp_path, body):
    (tmp_path / "media.py").write_text(f"def digest(value):\n    {body}\n")
    run = kvaudit("check", "--digest", f"{tmp_path}/media.py:digest")
    assert (run.code, "takes none of these" in run.err) == (2, True)


def test_every_format_shows_both_values():
    result = check(digest=digests.concatenated_frames)
    (finding,) = result.findings
    for report in (text, json_report, junit, sarif, html):
        page = re.sub("</?span>", "", report.dumps(result, Run("medium"))).replace("&#39;", "'")
        assert [value in page for value in finding.values] == [True, True], report.__name__


def test_a_project_file_names_the_function_and_its_waiver(kvaudit, tmp_path, monkeypatch):
    subject = json.dumps(f"{FILE}:concatenated_frames")
    options = f"[check]\ndigest = {subject}\nwaive = ['{BLIND}:boundary']\nlock = 'keys.lock'\n"
    (tmp_path / "kvaudit.toml").write_text(options)
    monkeypatch.chdir(tmp_path)
    run = kvaudit("check", "--format", "json")
    assert (run.code, run.json["table"]["lists"]["framed"]) == (0, "waived")
