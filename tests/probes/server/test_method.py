"""Seeded runs on simulated fleets. `python -m benchmarks.servers` measures the error rates."""

import random

import pytest

from tests.probes.server.deployment import ROUTERS, Deployment, simulate

SEEDS = range(8)


def outcomes(declared=1, **settings):
    runs = ((Deployment(rng=random.Random(~seed), **settings), seed) for seed in SEEDS)
    return {simulate(deployment, declared, seed) for deployment, seed in runs}


def no_salt(call, _):
    return call.model


@pytest.mark.parametrize("router", ROUTERS)
def test_declared_replicas_are_told_apart(router):
    fleet = {"replicas": 3, "declared": 3, "router": router}
    assert outcomes(**fleet) == {"pass"}
    assert outcomes(**fleet, namespace=no_salt) == {"fail"}


@pytest.mark.parametrize("router", ROUTERS)
def test_a_leaking_fleet_is_never_clean_if_its_replicas_are_not_declared(router):
    assert "pass" not in outcomes(replicas=5, router=router, namespace=no_salt)


def test_one_shared_block_is_a_finding():
    assert outcomes(namespace=lambda call, block: block and call.salt) == {"fail"}


@pytest.mark.parametrize("block_size", [256, 1024])
def test_longer_prompts_fill_large_blocks(block_size):
    assert outcomes(block_size=block_size) == {"pass"}
    assert outcomes(block_size=block_size, namespace=no_salt) == {"fail"}


@pytest.mark.parametrize("length", [46, 47, 48, 500])
def test_a_template_that_almost_fills_a_block_is_no_alarm(length):
    assert "fail" not in outcomes(template="x" * length)


@pytest.mark.parametrize(
    "report",
    [
        lambda call, count: None,
        lambda call, count: 0,
        lambda call, count: 10**9,
        lambda call, count: 100 * call.number,
        lambda call, count: 100 * (call.number % 2),
        lambda call, count: call.number**3 % 97,
        lambda call, count: min(count, 4),
    ],
    ids=["none", "zero", "constant", "a running total", "alternating", "noise", "too few"],
)
def test_a_count_that_means_nothing_is_untested(report):
    assert outcomes(report=report) == {"untested"}
