"""The pairs of namespaces that must not share a cache."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from kvaudit.probes.server.client import ApiKey
from kvaudit.probes.server.routes import Body, Route


class Namespace(NamedTuple):
    model: str
    key: ApiKey
    salt: str | None = None

    def body(self, route: Route, prompt: str) -> Body:
        salt = {} if self.salt is None else {"cache_salt": self.salt}
        return {"model": self.model, **route.body(prompt), **salt}


class Adapter(NamedTuple):
    name: str
    model: str
    """What a request's `model` must be to use it."""
    label: str
    """Its name in reports."""


class Pair(NamedTuple):
    name: str
    a: Namespace
    b: Namespace
    rule: str
    fields: tuple[str, ...]
    fault: str
    """What a hit shows, as a clause."""
    wave: int = 2
    """Earlier waves run first. A field that they find dropped needs no more pairs."""
    may_be_refused: bool = False
    """Whether a server that always refuses one side is safe from this fault."""


_SALT_LENGTHS = {"SALT_A": 32, "SALT_B": 32, "LONG_SALT": 63}


def random_salts() -> dict[str, str]:
    """By the shell variable that stands for each in a finding's commands."""
    return {name: secrets.token_hex(32)[:length] for name, length in _SALT_LENGTHS.items()}


def is_valid_salt(name: str) -> bool:
    """Whether servers take the name as a salt. vLLM refuses a slash or an at sign."""
    return re.fullmatch(r"[\w.-]{1,128}", name) is not None


def pairs_for(
    base: Namespace,
    adapters: Sequence[Adapter],
    tenants: Sequence[ApiKey],
    salts: Mapping[str, str],
) -> list[Pair]:
    """The first pair is the only one that a route without a count can be tried with."""
    of_tenants = (
        _key_pairs(base, adapters, *tenants) if tenants else _salt_pairs(base, adapters, salts)
    )
    return [*of_tenants, *_adapter_pairs(base, adapters)]


def _salt_pairs(
    base: Namespace, adapters: Sequence[Adapter], salts: Mapping[str, str]
) -> Iterator[Pair]:
    a, b = (base._replace(salt=salts[name]) for name in ("SALT_A", "SALT_B"))
    fault = "a request without a salt hit the cache of a request with one"
    yield Pair("a salt and none", a, base, "field-dropped", ("salt",), fault, wave=0)
    fault = "a request hit the cache of a request with another salt"
    yield Pair("two salts", a, b, "field-dropped", ("salt",), fault, wave=1)
    yield Pair(
        "two long salts",
        base._replace(salt=salts["LONG_SALT"] + "a"),
        base._replace(salt=salts["LONG_SALT"] + "b"),
        "namespace-collision",
        ("salt",),
        "two salts of 64 characters that differ only in the last one share a cache",
    )
    # A gateway may send each adapter to another backend, with other rules for the salt.
    for adapter in adapters:
        yield Pair(
            f"two salts under {adapter.label}",
            a._replace(model=adapter.model),
            b._replace(model=adapter.model),
            "field-dropped",
            ("salt",),
            f"under adapter {adapter.label}, {fault}",
        )
    if not adapters:
        return
    adapter = min(adapters, key=lambda each: not is_valid_salt(each.name))
    yield Pair(
        "adapter's name as salt",
        base._replace(model=adapter.model),
        base._replace(salt=adapter.name),
        "namespace-collision",
        ("lora_name", "salt"),
        f"the base model hit the cache of adapter {adapter.label} when its salt was that name",
        may_be_refused=True,
    )


def _key_pairs(
    base: Namespace, adapters: Sequence[Adapter], first: ApiKey, second: ApiKey
) -> Iterator[Pair]:
    a, b = base._replace(key=first), base._replace(key=second)
    fault = f"the key in {second.variable} hit the cache of the key in {first.variable}"
    yield Pair("two API keys", a, b, "field-dropped", ("api_key",), fault, wave=0)
    for adapter in adapters:
        yield Pair(
            f"two API keys under {adapter.label}",
            a._replace(model=adapter.model),
            b._replace(model=adapter.model),
            "field-dropped",
            ("api_key",),
            f"under adapter {adapter.label}, {fault}",
            may_be_refused=True,  # an adapter may belong to one tenant
        )


def _adapter_pairs(base: Namespace, adapters: Sequence[Adapter]) -> Iterator[Pair]:
    for adapter in adapters:
        yield Pair(
            f"{adapter.label} and the base",
            base._replace(model=adapter.model),
            base,
            "field-dropped",
            ("lora_name",),
            f"the base model hit the cache of adapter {adapter.label}",
            wave=1,
        )
    for first, second in combinations(adapters, 2):
        yield Pair(
            f"adapters {first.label}, {second.label}",
            base._replace(model=first.model),
            base._replace(model=second.model),
            "namespace-collision",
            ("lora_name",),
            f"adapter {second.label} hit the cache of adapter {first.label}",
        )
