"""Chooses the base model and the adapters to test, from the server's list of models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.probes.server.client import ApiKey, Client, NotFound, RequestFailed
from kvaudit.probes.server.pairs import Adapter, is_valid_salt

MODELS_PATH = "/v1/models"
ADAPTERS_TRIED = 2
_LONGEST_LABEL = 60


class _Card(msgspec.Struct):
    id: str
    owned_by: Any = None
    root: Any = None
    parent: str | None = None


class Models(NamedTuple):
    base: str
    owner: str
    """The list's `owned_by`, which may name the engine."""
    adapters: list[Adapter]
    left_out: int
    """How many more adapters the server lists."""


async def discover(
    client: Client,
    key: ApiKey,
    model: str | None,
    adapters: Sequence[str],
    adapter_prefixes: Mapping[str, str],
) -> Models:
    """`model` and `adapters` are what the user named. `adapter_prefixes` is by `owned_by`."""
    cards = {card.id: card for card in await _cards(client, key, is_needed=model is None)}
    if model is None:
        model = next((card.id for card in cards.values() if not card.parent), None)
    if model is None:
        raise OperationFailed(f"{client.url}{MODELS_PATH} lists no base model. Pass --model NAME")
    base = cards.get(model, _Card(model))
    if base.parent or model in adapters:
        name = _label(client, model)
        raise InputError(f"{name} is an adapter: name it with --adapter, and its base with --model")

    def is_of_base(card: _Card) -> bool:
        parent = cards.get(card.parent or "", base)  # a model may be served under several names
        return bool(card.parent) and (parent.root or parent.id) == (base.root or base.id)

    listed = [card.id for card in cards.values() if is_of_base(card)]
    # SGLang answers to any name, so `model` may not be in its list.
    owner = str((cards.get(model) or next(iter(cards.values()), base)).owned_by)
    prefix = adapter_prefixes.get(owner, "").format(base=model)
    names = list(dict.fromkeys(name.removeprefix(prefix) for name in adapters))
    names = names or sorted(listed, key=lambda name: not is_valid_salt(name))[:ADAPTERS_TRIED]
    chosen = [Adapter(name, prefix + name, _label(client, name)) for name in names]
    if len({adapter.label for adapter in chosen}) < len(chosen):
        chosen = [each._replace(label=f"{each.label} #{n}") for n, each in enumerate(chosen, 1)]
    return Models(model, owner, chosen, len(set(listed) - set(names)))


async def _cards(client: Client, key: ApiKey, *, is_needed: bool) -> list[_Card]:
    """A server may have no list. One that cannot be read is an error: it may hold adapters."""
    try:
        listed = (await client.ask(MODELS_PATH, key)).body.get("data")
        return msgspec.convert(listed, list[_Card])
    except NotFound as failure:
        problem = str(failure)
    except msgspec.ValidationError:
        problem = f"{MODELS_PATH} did not answer with a list of models"
        if listed:
            raise OperationFailed(f"{client.url}: {problem}") from None
    except RequestFailed as failure:
        raise OperationFailed(f"{client.url}: {failure}") from None
    if is_needed:
        advice = "Check the URL. If the server has no such list, pass --model NAME"
        raise OperationFailed(f"{client.url}: {problem}. {advice}")
    return []


def _label(client: Client, name: str) -> str:
    label = client.hide_secrets(name)
    return label if len(label) <= _LONGEST_LABEL else f"...{label[-_LONGEST_LABEL:]}"
