import textwrap

import pytest

from kvaudit.testing import assert_keys_sound
from tests.probes import hashers

SOUND = """
    import hashlib, json
    def sound(request, size):
        scope = sorted((k, v) for k, v in request.items() if k != "tokens")
        ends = range(size, len(request["tokens"]) + 1, size)
        texts = (json.dumps([scope, request["tokens"][:end]]) for end in ends)
        return [hashlib.sha256(text.encode()).digest() for text in texts]
"""


@pytest.fixture
def check_body(kvaudit, tmp_path):
    """Checks a hasher file whose function has this body."""

    def run(body, *options):
        file = tmp_path / "keys.py"
        function = f"import os, sys, time\ndef keys(request, size):\n    {body}\n"
        file.write_text(textwrap.dedent(SOUND) + function)
        return kvaudit("check", "--hasher", f"{file}:keys", "--fields", "salt", *options)

    return run


def test_a_sound_hasher_passes_whatever_it_prints(check_body):
    run = check_body("print('noise'); os.write(1, b'more'); return sound(request, size)")
    assert (run.code, "noise" in run.words) == (0, False)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", "ZeroDivisionError: division by zero (keys.py:10)"),
        ("return sound(request, size) if 'salt' not in request else {}['x']", "KeyError"),
        ("sys.exit(0)", "SystemExit"),
        ("os._exit(0)", "exited with status 0"),
        ("os.abort()", "killed by signal"),
        ("time.sleep(60)", "no answer within 2 s"),
        ("return None", "NoneType, not a list"),
        ("return []", "returned 0 keys"),
        ("return sound(request, size)[:1]", "returned 1 keys"),
        ("return [None] * 4", "a key must be"),
        ("raise ValueError('no')", "refuses a plain request"),
        ("return (", "could not be loaded: SyntaxError"),
    ],
)
def test_a_subject_that_does_not_answer_is_no_pass(check_body, body, cause):
    run = check_body(body, "--timeout", 2 if "sleep" in body else 60)
    assert (run.code, len(run.err.splitlines())) == (2, 1)
    assert cause in run.err


@pytest.mark.parametrize("evasion", ["[]", "int('x')"])
def test_a_field_that_gets_no_keys_is_inconclusive(check_body, evasion):
    run = check_body(f"return {evasion} if 'salt' in request else sound(request, size)")
    assert run.code in (2, 3)


def test_refused_values_are_listed_as_untested(check_body):
    body = "return int('x') if len(request.get('salt', '')) > 99 else sound(request, size)"
    run = check_body(body, "--format", "json")
    assert run.code == 0
    assert any("Refused values of salt" in line for line in run.json["untested"])


def test_the_callers_hash_seed_does_not_hide_unstable_keys(check_body, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    body = "return sound({**request, 'root': hash('x')}, size)"
    assert "unstable-key" in check_body(body).out
    assert check_body(body, "--seed", "0").code == 0


def test_waivers_are_counted_and_stale_ones_named(kvaudit):
    def run(*waivers):
        options = [word for waiver in waivers for word in ("--waive", waiver)]
        return kvaudit("check", "vllm@0.30", *options, "--format", "json")

    one = run("namespace-collision:lora_path", "weak-key")
    assert (one.code, len(one.json["findings"]), len(one.json["waived"])) == (1, 1, 1)
    assert one.json["stale_waivers"] == ["weak-key"]
    assert run("namespace-collision").code == 0


@pytest.mark.usefixtures("lock_only")
def test_a_waiver_for_one_kind_of_drift_leaves_the_others(kvaudit, tmp_path):
    lock = "--lock", tmp_path / "lock"
    kvaudit("check", "vllm@0.30", *lock, "--update-lock")
    run = kvaudit("check", "vllm@0.31", *lock, "--waive", "key-drift:salt", "--format", "json")
    assert (run.code, len(run.json["findings"])) == (1, 2)


def test_unstable_keys_are_not_locked(kvaudit, tmp_path):
    run = kvaudit("check", "vllm@0.28", "--lock", tmp_path / "lock", "--update-lock")
    assert (run.code, list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize("update", [[], ["--update-lock"]])
def test_a_file_that_is_no_lock_is_refused_and_kept(kvaudit, tmp_path, update):
    other = tmp_path / "uv.lock"
    other.write_text("version = 1\n")
    assert kvaudit("check", "vllm@0.31", "--lock", other, *update).code == 2
    assert other.read_text() == "version = 1\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give one of"),
        ("untagged --installed vllm", "give one of"),
        ("untagged --fields salt", "needs --hasher"),
        ("--digest keys.py:f --fields salt", "needs --hasher"),
        ("--digest keys.py:f --lock keys.lock", "does not go with --digest"),
        ("--digest keys.py", "--digest takes FILE.py:FUNCTION"),
        ("untagged --against router.py", "--against takes FILE.py:FUNCTION"),
        ("untagged --against nowhere.py:f", "--against nowhere.py: no such file"),
        ("untagged --against dinamo", "Did you mean dynamo"),
        ("--hasher keys.py --fields salt", "FILE.py:FUNCTION"),
        ("--hasher nowhere.py:f --fields salt", "no such file"),
        ("--hasher keys.py:f --fields salt:float", "int or str"),
        ("--installed vllm --python nowhere", "no such program"),
        ("untagged --waive collisions", "Rules: namespace-collision"),
        ("untagged --lock nowhere", "--update-lock"),
        ("untagged --update-lock", "needs --lock"),
    ],
)
def test_bad_usage_gets_one_line(kvaudit, arguments, cause):
    run = kvaudit("check", *arguments.split())
    assert (run.code, len(run.err.splitlines())) == (2, 1)
    assert cause in run.err


def test_the_assertion_passes_or_shows_the_pair():
    assert assert_keys_sound(hashers.as_names, ["lora_name", "salt"]).verdict == "clean"
    with pytest.raises(AssertionError, match=r'"salt": "acme"'):
        assert_keys_sound(hashers.untagged_values, "lora_name,salt")
    with pytest.raises(AssertionError, match="returned 0 keys"):
        assert_keys_sound(lambda request, size: [], "salt")


def test_the_assertion_warns_of_a_function_that_cannot_be_restarted():
    with pytest.warns(UserWarning, match="fresh process"):
        assert_keys_sound(lambda request, size: hashers.chain(request, size), "salt")
