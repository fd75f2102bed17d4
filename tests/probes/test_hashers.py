import json

import pytest

from kvaudit import check
from tests.probes.hashers import BROKEN, SOUND


def sampled(cases):
    """The first case of each rule runs by default, and the others are slow tests."""
    sample = {case[1:-2]: name for name, case in reversed(cases.items())}.values()
    return [pytest.param(name, marks=[] if name in sample else pytest.mark.slow) for name in cases]


@pytest.mark.parametrize("name", sampled(SOUND))
def test_a_sound_function_passes(name):
    function, fields = SOUND[name]
    result = check(hasher=function, fields=fields)
    assert (result.findings, result.doubts) == ((), ())


@pytest.mark.parametrize("name", sampled(BROKEN))
def test_a_fault_is_caught_under_its_rule_with_a_pair_that_shows_it(name):
    function, rule, field, fields = BROKEN[name]
    findings = check(hasher=function, fields=fields).findings
    assert any(finding.rule == rule and field in finding.fields for finding in findings)
    if rule != "unstable-key":
        assert "unstable-key" not in {finding.rule for finding in findings}
    for finding in findings:
        example = finding.example
        if example and example.requests[0] is not example.requests[1]:
            first, second = (
                function(json.loads(json.dumps(request)), example.block_size)[block]
                for request, block in zip(example.requests, example.blocks, strict=True)
            )
            assert (first == second) == example.equal
