"""TensorRT-LLM's way to say whose cache a request may use."""

from __future__ import annotations

from kvaudit.core.scope import Scope

_FIELDS = ("lora_id", "salt")


class ReuseScope(Scope):
    """`ReuseScope(lora_id=None, salt=None)`, by position or by name.

    It keeps its fields in the order they were spelled, because the `untagged` scheme hashes them
    in that order. Compare `.namespace` to ask whether two scopes mean the same.
    """

    def __init__(self, *values: int | str | None, **named: int | str | None) -> None:
        fields = dict(zip(_FIELDS, values, strict=False)) | named
        if len(fields) != len(values) + len(named) or not fields.keys() <= set(_FIELDS):
            raise TypeError("ReuseScope takes lora_id and salt, each at most once")
        given = tuple((name, value) for name, value in fields.items() if value is not None)
        for name, value in given:
            is_id = type(value) is int and 0 <= value < 2**64
            if not is_id and not (name == "salt" and isinstance(value, str)):
                raise ValueError(f"{name} must be an integer from 0 to 2^64-1")
        super().__init__(given)
