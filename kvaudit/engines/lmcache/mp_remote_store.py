"""The multiprocess server's L2 objects in a server: `<model>@<rank>[@<group>]@<hash>[@<salt>]`."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from kvaudit.core.entries import Form
from kvaudit.core.scheme import Scheme
from kvaudit.engines.lmcache.mp_store import L2Layout, Object
from kvaudit.engines.lmcache.names import flatten
from kvaudit.stores.layout import Store
from kvaudit.stores.remote.target import RemoteBackend
from kvaudit.stores.target import Destination, Upgrade

_SLASH_KEPT = (0, 5)
"""Before this release, the S3 adapter writes each `/` as `_`."""

# Valkey's adapter may put a prefix and `@` before the model.
_NAME = re.compile(
    r"([^@]+(?:@[^@]+)??@[0-9a-f]{8,9})(@[0-9a-f]{1,8}|)@([0-9a-f]{64}|[0-9a-f]{16})(@[^@/]+|)"
)
_MODEL_NEEDED = (
    "Before 0.5.0, LMCache's S3 adapter writes a / in the model's name as _, and later releases "
    "keep the /. Pass --model-name with the name that LMCache has for {}."
)
_OTHER_MODEL = (
    "--model-name {} is not the stored model, {}, even with each / as _. Pass the name that "
    "LMCache has for that model."
)


@dataclass(frozen=True, repr=False)
class Key(Object):
    def name(self, key: bytes) -> str:
        return f"{self.worker}{self.group}@{key.hex()}{self.suffix}"

    @property
    def model(self) -> str:
        return self.worker.rpartition("@")[0]

    def of_model(self, model: str) -> Key:
        return replace(self, worker=model + self.worker[len(self.model) :])


_form = lru_cache(maxsize=4096)(Key)


class RemoteL2Layout(L2Layout):
    title = "LMCache's multiprocess remote store"
    hash_pattern = ""
    shares_server = True

    def sample_form(self, scheme: Scheme, suffix: str) -> None:
        return None

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        worker, group, digits, salt = match.groups()
        return _form(len(digits) // 2, salt, worker, group), bytes.fromhex(digits)

    def unfinished(self, name: str) -> None:
        return None

    def leftover(self, name: str) -> None:
        return None

    def model(self, form: Form) -> str:
        return flatten(_key(form).model)

    def model_title(self, store: Store, form: Form) -> str:
        return _key(form).model

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        plain, (models, obstacles) = super().destination(store, upgrade), _respelled(store, upgrade)

        def reform(form: Form, suffix: str) -> Form | None:
            new = plain.reform(form, suffix)
            return new and _key(new).of_model(models.get(_key(new).model, _key(new).model))

        return replace(plain, reform=reform, obstacles=obstacles)


def _key(form: Form) -> Key:
    assert isinstance(form, Key)
    return form


def _respelled(store: Store, upgrade: Upgrade) -> tuple[dict[str, str], tuple[str, ...]]:
    """How the new release spells each model if that changes, and why that may not be known."""
    backend, given = store.backend, upgrade.model_name
    is_bucket = backend.server.is_bucket if isinstance(backend, RemoteBackend) else None
    keys = list(map(_key, store.forms))
    if is_bucket is False:
        return {}, ()
    if not Object(0).under(upgrade.new, "").group or _is_early(upgrade.new):
        return {key.model: flatten(key.model) for key in keys if is_bucket}, ()
    # A detected scheme that equals the new one is the same object: its release is not known.
    is_late = upgrade.old is not upgrade.new and (upgrade.old.release or ()) >= _SLASH_KEPT
    may_be_flat = (key.model for key in keys if not (is_late and key.group))
    flat = sorted({model for model in may_be_flat if "_" in model and "/" not in model})
    if given is None:
        return {}, tuple(_MODEL_NEEDED.format(model) for model in flat if is_bucket)
    others = sorted({flatten(key.model) for key in keys} - {flatten(given)})
    return {flatten(given): given}, tuple(_OTHER_MODEL.format(given, model) for model in others)


def _is_early(scheme: Scheme) -> bool:
    return scheme.release is not None and scheme.release < _SLASH_KEPT
