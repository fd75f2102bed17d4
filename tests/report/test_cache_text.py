"""The text report on a cache."""

import pytest

from kvaudit.core.findings import Finding
from kvaudit.core.results import SchemeSummary
from kvaudit.report.common import Run
from kvaudit.report.text import dumps
from tests.captures import store_and_log
from tests.report.results import scanned


def test_a_schemes_releases_are_given_where_it_is_first_named(kvaudit):
    run = kvaudit("scan", *store_and_log("vllm-0.30-store"))
    prose, _, command = run.words.rpartition("kvaudit migrate")
    for name, releases in ("vllm-0.29", "vLLM 0.29 to 0.30"), ("vllm-0.31", "vLLM 0.31 to 0.36"):
        assert prose.partition(name)[2].startswith(f" ({releases})")
    assert "--to vllm-0.31 --trust-log" in command


@pytest.mark.parametrize(
    ("colliding", "other", "is_advised"),
    [
        ((2, 0), Finding("weak-key", "b", "Short."), True),
        ((2, 2), Finding("weak-key", "b", "Short."), False),
        ((0, 0), Finding("weak-key", "b", "Short."), False),
        ((2, 0), Finding("namespace-collision", "the engine in front", "Shared."), False),
        ((2, 0), Finding("field-dropped", "a", "Lost."), False),
    ],
)
def test_a_release_is_advised_only_if_it_ends_every_collision(colliding, other, is_advised):
    schemes = SchemeSummary("a", colliding[0], 0), SchemeSummary("b", colliding[1], 0)
    result = scanned(other, schemes=schemes, actions={"keep": 0, "rekey": 1, "invalidate": 0})
    assert ("Use b, which" in dumps(result, Run())) == is_advised
