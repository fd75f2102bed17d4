"""`check --installed` on real releases, against the built-in schemes."""

import pytest

from kvaudit import api
from kvaudit.core.errors import InputError
from kvaudit.pipeline.installed import installed_subject
from tests.engines.real.launch import python_with

pytestmark = pytest.mark.engines

LMCACHE, WITH_VLLM = "lmcache-0.5.6", "lmcache-0.5.6 vllm-0.31.0"


def faults(result):
    return sorted((finding.rule, finding.fields) for finding in result.findings)


@pytest.mark.parametrize(
    ("releases", "spec", "scheme"),
    [
        ("vllm-0.30.0", "vllm", "vllm-0.29"),
        ("vllm-0.31.0", "vllm", "vllm-0.31"),
        ("vllm-0.36.0", "vllm", "vllm-0.31"),
        ("sglang-0.5.19", "sglang", "sglang-0.4.10"),
        ("sglang-0.5.23", "sglang", "sglang-0.5.20"),
        ("sglang-1.0.1", "sglang", "sglang-1.0.1"),
        (LMCACHE, "lmcache", "lmcache-0.4.6"),
        (WITH_VLLM, "lmcache", "lmcache-0.4.6:seed=random"),
        (LMCACHE, "lmcache-mp", "lmcache-mp-0.4.7"),
        (WITH_VLLM, "lmcache-mp", "lmcache-mp-0.4.7"),
    ],
)
def test_a_release_has_the_findings_of_its_scheme(releases, spec, scheme, tmp_path):
    result = api.check(installed=spec, python=python_with(tmp_path, *releases.split()))

    assert result.subject == f"{spec} {releases.split()[0].partition('-')[2]}"
    assert result.equals[0] == scheme
    assert faults(result) == faults(api.check(scheme))
    assert ("1,000,000" in " ".join(result.untested)) == (scheme == "sglang-1.0.1")
    if scheme == "vllm-0.31":
        assert result.verdict == "clean"
    else:
        assert "namespace-collision" in {finding.rule for finding in result.findings}


@pytest.mark.parametrize(
    ("releases", "spec", "schemes"),
    [
        (
            "vllm-0.30.0",
            "vllm:algo=sha256_cbor,seed=0",
            ("vllm-0.29:algo=sha256_cbor,seed=0", "vllm-0.19:algo=sha256_cbor,seed=0"),
        ),
        ("vllm-0.31.0", "vllm:algo=xxhash", ("vllm-0.31:algo=xxhash",)),  # Its root is random.
        ("sglang-0.5.23", "sglang:algo=sha256-bigram", ("sglang-0.5.20:algo=sha256-bigram",)),
        ("sglang-1.0.1", "sglang:algo=sha256-bigram", ("sglang-1.0.1:algo=sha256-bigram",)),
        (WITH_VLLM, "lmcache:algo=sha256", ("lmcache-0.4.6:algo=sha256,seed=vllm-none-hash",)),
    ],
)
def test_options_reach_the_engine(releases, spec, schemes, tmp_path):
    python = python_with(tmp_path, *releases.split())
    with installed_subject(spec, python=python, seed=None, timeout=None) as (_, equals):
        assert equals == schemes


@pytest.mark.parametrize("engine", ["lmcache", "lmcache-mp"])
def test_lmcache_may_not_fall_back_unseen(engine, tmp_path):
    with pytest.raises(InputError, match="fell back to builtin"):
        api.check(installed=f"{engine}:algo=sha256_cbor", python=python_with(tmp_path, LMCACHE))
