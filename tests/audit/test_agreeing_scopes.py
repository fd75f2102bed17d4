from random import Random

from kvaudit.audit.blocks import Scopes
from kvaudit.core.scope import ADAPTER_FIELDS, FIELDS, Scope


def random_scope(random):
    values = {"lora_id": [0, 1], "tags": [(), (("a", "b"),)]}
    given = (name for name in FIELDS if random.random() < 0.35)
    fields = tuple((name, random.choice(values.get(name, ["", "a", "b"]))) for name in given)
    unknown = random.choice([(), ADAPTER_FIELDS, FIELDS, random.sample(FIELDS, 2)])
    return Scope(fields, frozenset(unknown))


def test_the_index_finds_the_same_scopes_as_trying_each():
    random = Random(0)
    values = [random_scope(random) for _ in range(250)]
    scopes = Scopes(values, ())
    for scope in values:
        expected = [number for number, each in enumerate(values) if scope.agrees_with(each)]
        assert list(scopes.agreeing(scope)) == expected


def test_a_tenant_is_compared_only_with_its_own_scopes(monkeypatch):
    scopes = Scopes([Scope((("salt", n),)) for n in range(100)], ())
    compared = []
    monkeypatch.setattr(Scope, "agrees_with", lambda _, other: compared.append(other) or True)
    assert list(scopes.agreeing(Scope((("salt", 70),), frozenset(ADAPTER_FIELDS)))) == [70]
    assert compared == [scopes.values[70]]
