"""A project's options, in `kvaudit.toml` or `pyproject.toml`."""

import pytest

from tests.captures import FIXTURES, MIGRATIONS, store_and_log

STORE, _, LOG = store_and_log("vllm-0.30-store")
LOCK = FIXTURES / "locks/version-1.lock"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, name="kvaudit.toml", **how: (tmp_path / name).write_text(text, **how)


def test_a_ci_step_is_one_word(kvaudit, project):
    project(f"[check]\nscheme = 'trtllm-v2-scope-u32'\nlock = '{LOCK}'\nformat = 'json'")
    run = kvaudit("check")
    assert (run.code, {found["rule"] for found in run.json["findings"]}) == (1, {"key-drift"})
    assert "kvaudit.toml sets scheme, lock, format" in run.err


@pytest.mark.parametrize(
    ("name", "table"),
    [("kvaudit.toml", ""), ("kvaudit.toml", "[scan]"), ("pyproject.toml", "[tool.kvaudit.scan]")],
)
def test_options_are_read_from_either_file(kvaudit, project, name, table):
    project(f"{table}\ntarget = '{STORE}'\nrequests = '{LOG}'\nformat = 'json'", name)
    run = kvaudit("scan")
    assert (run.code, run.json["entries"]["shared"]) == (1, 4)
    assert f"{name} sets target, requests, format" in run.err


def test_the_command_line_outranks_a_section_and_that_the_top(kvaudit, project):
    project(
        f"requests = ['{LOG}']\nformat = 'sarif'\nto = 'vllm@0.30'\nlock = 'unused'\n"
        "adapter_path = { acme = 'adapters/acme' }\n[scan]\nformat = 'json'\n",
        encoding="utf-8-sig",
    )
    report = kvaudit("scan", STORE, "--to", "vllm@0.31").json
    assert report["to"] == "vllm-0.31"
    assert report["entries"] == MIGRATIONS["vllm-0.30-store"]["entries"] | {"damaged": 0}


def test_another_subject_does_not_take_the_projects_waivers(kvaudit, project):
    project("[check]\nhasher = 'keys.py:keys'\nfields = ['salt']\nwaive = ['namespace-collision']")
    assert kvaudit("check", "trtllm-v2-lora").code == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("reqests = 'log'", "no option reqests. Did you mean requests?"),
        ("[scna]\nonly = 'x'", "Did you mean scan?"),
        ("[scan]\nlock = 'x'", "[scan] there is no option lock"),
        ("[migrate]\ntrust-log = true", "--trust-log belongs on the command line"),
        ("skip-bad-lines = 'no'", "must be true or false"),
        ("only = ['a', 'b']", "one string or number"),
        ("block-size = 'big'", "--block-size"),
        ("scan = 1", "write [scan]"),
        ("only = ", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(kvaudit, project, text, cause):
    project(text)
    run = kvaudit("scan", STORE)
    assert (run.code, cause in run.words) == (2, True), run.err
    assert kvaudit("scan", "--help").code == 0


def test_another_tools_pyproject_is_left_alone(kvaudit, project):
    project("[tool.other\n", "pyproject.toml")
    assert kvaudit("schemes")[::2] == (0, "")


@pytest.mark.parametrize(
    "text",
    [
        "[tool]\nkvaudit = { check = { lock = 'LOCK' } }",
        "tool = { kvaudit.lock = 'LOCK' }",
        "[ tool . 'kvaudit' ]\nlock = 'LOCK'",
        '[tool."kv\\u0061udit"]\nlock = "LOCK"',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_table_counts_in_any_spelling(kvaudit, project, text, encoding):
    project(text.replace("LOCK", str(LOCK)), "pyproject.toml", encoding=encoding)
    assert kvaudit("check", "no-such-scheme").err.startswith("kvaudit: pyproject.toml sets lock\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[tool.kvaudit]]\nlock = 'x'", "must be a table"),
        ("[tool]\nkvaudit = {", "not valid TOML"),
    ],
)
def test_a_table_that_cannot_be_read_does_not_turn_the_gate_off(kvaudit, project, text, cause):
    project(text, "pyproject.toml")
    run = kvaudit("check", "trtllm-v2-scope")
    assert (run.code, cause in run.err) == (2, True)
