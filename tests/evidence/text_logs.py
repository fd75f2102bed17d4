"""The old name of `tests.evidence.requests.bodies`. Delete it once nothing imports it."""

from tests.evidence.requests.bodies import *  # noqa: F403
