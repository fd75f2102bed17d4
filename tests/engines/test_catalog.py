import pickle

import pytest

from kvaudit.core.errors import InputError
from kvaudit.core.request import Request
from kvaudit.engines.catalog import ENGINES, candidates, get_scheme, lineage, newest, scheme_label

ROOT = "ab" * 32


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("vllm@0.30", "vllm-0.29"),
        ("vllm@v0.30.0.post1+cu128", "vllm-0.29"),
        ("vllm@0.31.0rc1", "vllm-0.31"),
        ("vllm@0.36", "vllm-0.31"),
        ("vllm@0.11.0:seed=0", "vllm-0.10.2:seed=0"),
        ("vllm@0.9.2:seed=0,algo=sha256", "vllm-0.9:algo=sha256,seed=0"),
        ("vllm@0.13:algo=xxhash", "vllm-0.11.1:algo=xxhash"),
        ("vllm@0.31:algo=sha256,lookahead=0", "vllm-0.31"),
        ("vllm@0.33:lookahead=2", "vllm-0.31:lookahead=2"),
        (f"vllm-0.19:root={ROOT.upper()}", f"vllm-0.19:root={ROOT}"),
        ("sglang@0.5.19", "sglang-0.4.10"),
        ("sglang@1.0.1:algo=sha256-bigram", "sglang-1.0.1:algo=sha256-bigram"),
        ("lmcache@0.3.2", "lmcache-0.3.1"),
        ("lmcache@0.3.15:seed=0,algo=sha256_cbor", "lmcache-0.3.4:algo=sha256_cbor,seed=0"),
        ("lmcache@0.4.5:algo=builtin", "lmcache-0.4.1"),
        ("lmcache@0.5.7.post1", "lmcache-0.4.6"),
        ("lmcache-mp@0.3.14", "lmcache-mp-0.4.2"),
        ("lmcache-mp@0.4.6", "lmcache-mp-0.4.4"),
        ("lmcache-mp@0.5.6:connector=sglang", "lmcache-mp-0.4.7:connector=sglang"),
        ("trtllm@1.3.0rc14", "trtllm-v2-lora"),
        ("trtllm@1.3.0rc25:salt_id=blake3", "trtllm-v2-scope-u32:salt_id=blake3"),
    ],
)
def test_spelling(spec, expected):
    scheme = get_scheme(spec)
    assert (str(scheme), scheme.warning) == (expected, None)


@pytest.mark.parametrize(
    ("spec", "name", "warning"),
    [
        ("vllm@0.40", "vllm-0.31", "newest known release is 0.36.0"),
        ("vllm@0.30.1rc1.dev45+g1a2b", "vllm-0.29", "development build"),
        ("vllm@0.11", "vllm-0.10.2", "keys changed in 0.11.1"),
        ("sglang@0.5", "sglang-0.4.10", "keys changed in 0.5.20"),
        ("lmcache@0.4.0", "lmcache-0.3.4", "not examined"),
        ("trtllm@1.3.0", "trtllm-v2-scope-u32", "newest known release is 1.3.0rc25"),
        ("trtllm@1.3.0rc27", "trtllm-v2-scope-u32", "-strsalt"),
        ("trtllm@1.3.0rc15", "trtllm-v2-scope", "salt_id"),
        ("trtllm@1.2.1", "trtllm-v2-lora", "not examined"),
    ],
)
def test_a_doubtful_release_warns(spec, name, warning):
    scheme = get_scheme(spec)
    assert scheme.name == name
    assert warning in scheme.warning


def test_a_release_is_kept_and_its_kind_chosen():
    assert get_scheme("vllm@0.34").release == (0, 34, 0)
    assert get_scheme("vllm-0.31").release is None
    assert get_scheme("trtllm@1.3.0rc14", kind="event").name == "trtllm-v1"
    assert get_scheme("vllm@0.30", kind="event").name == "vllm-0.29"
    assert get_scheme("lmcache@0.3.12").release == (0, 3, 12)


@pytest.mark.parametrize(
    ("release", "since"),
    [("0.5.5", "0.4.10"), ("0.5.17", "0.5.6"), ("0.5.22", "0.5.18"), ("1.0.1", "0.5.23")],
)
def test_sglang_has_event_schemes_of_its_own(release, since):
    scheme = get_scheme(f"sglang@{release}", kind="event")
    assert (scheme.name, scheme.kind) == (f"sglang-{since}-events", "event")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("trtllm-v2-scop", "Did you mean trtllm-v2-scope?"),
        ("vllm-0.30", "vllm@0.30"),
        ("vllm", "Name a release"),
        ("", "unknown scheme"),
        ("vlm@0.30", "Did you mean vllm?"),
        ("vllm@latest", "not a release number"),
        ("vllm@0.8.5", "known from 0.9"),
        ("vllm@0.9", "algo=sha256"),
        ("vllm-0.10:algo=builtin", "cannot be recomputed"),
        ("vllm@0.12:algo=xxhash", "needs release 0.13"),
        ("vllm@0.32:lookahead=1", "needs release 0.33"),
        ("vllm-0.10.2:algo=xxhash", "one of sha256, sha256_cbor"),
        ("vllm-0.29:lookahead=1", "Options: algo, seed, root"),
        ("vllm-0.31:lookahead=-1", "lookahead must be"),
        ("vllm-0.31:sed=0", "Did you mean seed?"),
        ("vllm-0.31:salt=hunter2", "no option 'salt'"),
        ("vllm-0.31:hunter2", "name=value"),
        ("vllm-0.31:root=hunter2", "hex digits"),
        ("vllm-0.31:seed=0,seed=1", "set twice"),
        (f"vllm-0.19:seed=0,root={ROOT}", "not both"),
        ("sglang@0.5.4:algo=sha256-bigram", "needs release 0.5.5"),
        ("lmcache@0.5.6:algo=blake3", "one of builtin, sha256_cbor, sha256"),
        ("lmcache@0.5.6:seed=hunter2", "PYTHONHASHSEED"),
        ("lmcache-mp@0.3.13", "known from 0.3.14"),
        ("lmcache-mp@0.5.5:connector=sglang", "needs release 0.5.6"),
        ("trtllm-v1-strsalt:salt_id=sha256", "takes no options"),
    ],
)
def test_a_bad_spec_gets_one_helpful_line(spec, message):
    with pytest.raises(InputError) as raised:
        get_scheme(spec)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "spec", "expected"),
    [
        ("vllm-0.19:algo=xxhash,seed=0", "vllm@0.31", "vllm-0.31:algo=xxhash,seed=0"),
        ("vllm-0.19:algo=xxhash,seed=0", "vllm@0.31:algo=sha256", "vllm-0.31:seed=0"),
        (f"vllm-0.19:root={ROOT}", "vllm@0.28", "vllm-0.19"),
        ("vllm-0.19:seed=0", f"vllm-0.19:root={ROOT}", f"vllm-0.19:root={ROOT}"),
        ("vllm-0.10:algo=sha256_cbor_64bit,seed=1", "vllm-0.31", "vllm-0.31:seed=1"),
        ("vllm-0.29:seed=0", "vllm-0.10", "vllm-0.10:algo=sha256,seed=0"),
        ("untagged:salt_id=blake3", "trtllm-v2-scope", "trtllm-v2-scope:salt_id=blake3"),
    ],
)
def test_inheritance(source, spec, expected):
    assert str(get_scheme(spec, inherit=get_scheme(source))) == expected


@pytest.mark.parametrize(
    ("spec", "prefix", "names"),
    [
        ("vllm-0.29", "vllm-", "0.29 0.31"),
        ("vllm-0.19", "vllm-", "0.19 0.29 0.31"),
        ("vllm-0.29:seed=0", "vllm-", "0.9 0.10 0.10.2 0.11.1 0.19 0.29 0.31"),
        ("vllm-0.29:algo=xxhash,seed=0", "vllm-", "0.11.1 0.19 0.29 0.31"),
        ("vllm-0.10:algo=sha256_cbor_64bit,seed=0", "vllm-", "0.10"),
        ("vllm-0.31:seed=0,lookahead=1", "vllm-", "0.31"),
        ("vllm-example", "vllm-", "example"),
        ("sglang-0.5.20:algo=sha256-bigram", "sglang-", "0.4.10 0.5.20 1.0.1"),
        ("sglang-0.5.6-events", "sglang-0.", "4.10-events 5.6-events 5.18-events 5.23-events"),
        ("sglang-0.5.6-events:algo=sha256-bigram", "sglang-0.5.", "6-events 18-events 23-events"),
        ("sglang-0.5.22-events-dynamo", "sglang-", "0.5.22-events-dynamo"),
        ("lmcache-0.4.6", "lmcache-", "0.3.1 0.3.3 0.3.4 0.4.1 0.4.6"),
        ("lmcache-0.4.6:python=3.11", "lmcache-", "0.3.1 0.3.3 0.4.1 0.4.6"),
        ("lmcache-0.4.6:algo=sha256,seed=0", "lmcache-", "0.3.4 0.4.1 0.4.6"),
        ("lmcache-mp-0.4.7:connector=sglang", "lmcache-mp-", "0.4.2 0.4.4 0.4.7"),
        ("trtllm-v2-scope", "trtllm-v2-", "lora taskid tagged scope scope-u32 scope-strsalt"),
        ("untagged", "", "untagged trtllm-v2-scope trtllm-v2-scope-u32 trtllm-v2-scope-strsalt"),
        ("trtllm-mooncake", "trtllm-", "mooncake-0 mooncake"),
        ("trtllm-v1-strsalt", "trtllm-", "v1 v1-strsalt"),
        ("trtllm-v1-collapsed", "trtllm-", "v1-collapsed"),
    ],
)
def test_lineage(spec, prefix, names):
    line = lineage(get_scheme(spec))
    assert [scheme.name for scheme in line] == [prefix + name for name in names.split()]
    assert get_scheme(spec) in line


def test_a_root_goes_only_to_generations_that_draw_one():
    line = lineage(get_scheme(f"vllm-0.19:algo=sha256_cbor,root={ROOT}"))
    assert [scheme.options.get("root") for scheme in line] == [ROOT, ROOT, ROOT, None, None]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("vllm-0.11.1:algo=xxhash,seed=0", "vllm-0.31:algo=xxhash,seed=0"),
        ("trtllm-v2-lora:salt_id=blake3", "trtllm-v2-scope-u32:salt_id=blake3"),
        ("vllm-example", "vllm-example"),
        ("sglang-0.4.10:algo=sha256-bigram", "sglang-0.5.20:algo=sha256-bigram"),
        ("sglang-0.4.10-events", "sglang-0.5.23-events"),
        ("sglang-0.5.22-events-dynamo", "sglang-0.5.22-events-dynamo"),
        ("lmcache-0.3.4:algo=sha256_cbor,seed=0", "lmcache-0.4.6:algo=sha256_cbor,seed=0"),
        ("lmcache-mp-0.4.2", "lmcache-mp-0.4.7"),
        ("untagged", "trtllm-v2-scope"),
        ("trtllm-v2-scope-u32", "trtllm-v2-scope-u32"),
        ("trtllm-v2-scope-strsalt", "trtllm-v2-scope-strsalt"),
        ("trtllm-v2-event-64", "trtllm-v2-event-64"),
        ("trtllm-mooncake-0", "trtllm-mooncake"),
        ("trtllm-v1", "trtllm-v1-strsalt"),
        ("trtllm-v1-collapsed", "trtllm-v2-event-v1"),
        ("trtllm-connector-pyhash", "trtllm-connector-pyhash"),
    ],
)
def test_newest(spec, expected):
    assert str(newest(get_scheme(spec))) == expected


def test_candidates_start_with_the_newest_and_its_defaults():
    assert list(map(str, candidates("vllm")[:2])) == ["vllm-0.31", "vllm-0.31:seed=0"]
    assert str(candidates("vllm")[-2]) == "vllm-0.9:algo=sha256,seed=0"
    assert str(candidates("trtllm", "storage")[0]) == "trtllm-v2-scope-u32"
    assert {scheme.key_size for scheme in candidates("trtllm", "event")} == {8}
    assert {scheme.key_size for scheme in candidates("sglang", "event")} == {8}
    assert {scheme.key_size for scheme in candidates("sglang", "storage")} == {32}


def test_of_candidates_with_equal_keys_the_plainer_comes_first():
    multiprocess, in_process = (list(map(str, candidates(e))) for e in ("lmcache-mp", "lmcache"))
    assert multiprocess[:3] == ["lmcache-mp-0.4.7", "lmcache-mp-0.4.4", "lmcache-mp-0.4.2"]
    assert "lmcache-mp-0.4.7:connector=saltless" in multiprocess
    assert in_process[:2] == ["lmcache-0.4.6", "lmcache-0.4.1"]
    assert {"lmcache-0.4.6:seed=0", "lmcache-0.3.4:unfull=true"} <= set(in_process)


@pytest.mark.parametrize("engine", ENGINES)
def test_candidates_are_distinct_and_stable_and_survive_pickling(engine):
    schemes, request = candidates(engine), Request.of({"tokens": [1, 2, 3, 4], "salt": "s"})
    assert len(set(schemes)) == len(schemes)
    for scheme in schemes:
        assert not scheme.unstable
        for copy in (get_scheme(str(scheme)), pickle.loads(pickle.dumps(scheme))):
            assert copy.keys(request, 2) == scheme.keys(request, 2)


@pytest.mark.parametrize(
    ("spec", "releases"),
    [
        ("vllm-0.29", " (vLLM 0.29 to 0.30)"),
        ("lmcache-0.4.6:seed=0", " (LMCache 0.4.6 to 0.5.7)"),
        ("trtllm-v2-lora", " (TensorRT-LLM, up to 1.3.0rc14)"),
        ("untagged", ""),
        ("vllm@0.30", ""),
        ("hasher.py:block_keys", ""),
    ],
)
def test_a_label_adds_the_releases(spec, releases):
    assert scheme_label(spec) == spec + releases
