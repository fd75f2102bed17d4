"""Turns a request body into tokens, with the tokenizer that `--tokenizer` names."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from kvaudit.core.errors import InputError, missing_extra
from kvaudit.core.request import Tokens, token_array
from kvaudit.evidence.requests.text import conversation
from kvaudit.evidence.requests.text.body import Json
from kvaudit.evidence.requests.text.protocol import (
    ChatRequest,
    Rules,
    Tokenizing,
    Unrenderable,
)
from kvaudit.files import limits
from kvaudit.files.errors import Malformed, unreadable

if TYPE_CHECKING:
    from kvaudit.evidence.requests.text.template import Traits

_ALWAYS_PASSED = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
_CLOCK = "strftime_now"
IN_USE = Lock()
"""Truncation changes the shared tokenizer's state, and a cluster's workers use threads."""
_loaded: dict[str, Any] = {}
"""The last tokenizer that was loaded, by its fingerprint."""


@dataclass(frozen=True)
class Tokenizer:
    name: str
    fingerprint: str
    """Shows whether another machine has the same files under that name."""
    template: str | None = field(repr=False)
    """From `--chat-template`. Replaces the tokenizer's own template."""
    rules: tuple[Rules, ...]
    """The rules of each vLLM release that may have served the log, oldest first."""

    @classmethod
    def of(
        cls,
        name: str | os.PathLike[str] | None,
        template: str | os.PathLike[str] | None,
        rules: tuple[Rules, ...],
    ) -> Tokenizer | None:
        if name is None:
            if template is not None:
                raise InputError("--chat-template needs --tokenizer")
            return None
        source = None if template is None else _read_template(Path(template))
        place = os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)
        with IN_USE:
            return cls(place, _load(place), source, rules)

    def loaded(self) -> Any:
        with IN_USE:
            if self.fingerprint not in _loaded and _load(self.name) != self.fingerprint:
                raise InputError(
                    f"--tokenizer {self.name}: a worker has different files under that name. Give "
                    "every machine the same tokenizer"
                )
            return _loaded[self.fingerprint]


def _read_template(path: Path) -> str:
    try:
        with path.open(encoding="utf-8") as file:
            source = file.read(limits.MAX_HEADER_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeError:
        raise InputError(f"{path}: not valid UTF-8") from None
    if not 0 < len(source) <= limits.MAX_HEADER_BYTES:
        raise InputError(f"{path}: not a chat template: it is {'too long' if source else 'empty'}")
    return source


def _load(name: str) -> str:
    """Loads the tokenizer into `_loaded`, and returns its fingerprint."""
    if not (find_spec("transformers") and find_spec("jinja2")):
        raise missing_extra("--tokenizer", "model")
    if not os.path.isdir(name) and (os.path.exists(name) or name.startswith((".", "/", "~"))):
        raise InputError(f"--tokenizer {name}: not a folder")
    from transformers import AutoTokenizer

    try:
        loaded: Any = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, truncation_side="left"
        )
        # From a model's config alone, transformers builds one with no vocabulary.
        is_usable = bool(loaded.encode("a", add_special_tokens=False))
    except Exception:  # Several libraries are involved, each with its own errors.
        is_usable = False
    if not is_usable:
        raise InputError(
            f"--tokenizer {name}: cannot be loaded. Give a folder that holds tokenizer.json, or "
            "the name of a model that this machine can fetch. A model's own code is never run"
        )
    parts = loaded.get_vocab(), loaded.chat_template, loaded.special_tokens_map, loaded.encode("a")
    fingerprint = xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())
    _loaded.clear()
    _loaded[fingerprint] = loaded
    return fingerprint


class Chat(NamedTuple):
    """The inputs of a chat template."""

    variables: Json
    messages: list[Json]


def truncated(ids: list[int], how: Tokenizing, is_spared: Sequence[int] = ()) -> Tokens:
    most = how.truncate_prompt_tokens
    if most is None or len(ids) <= most:
        return token_array(ids)
    spared = [at for at, flag in enumerate(is_spared) if flag] if sum(is_spared) <= most else []
    text = [at for at in range(len(ids)) if at not in spared]
    room = most - len(spared)
    kept = text[:room] if how.truncation_side == "right" else text[len(text) - room :]
    return token_array([ids[at] for at in sorted(spared + kept)])


class Renderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._given, self._loaded = tokenizer, tokenizer.loaded()
        self.rules = tokenizer.rules
        self._settings = set(signature(self._loaded.apply_chat_template).parameters)

    def rules_for(self, request: ChatRequest) -> tuple[Rules, ...]:
        """The rules of each release, or of only one if the releases agree on this request."""
        _, traits = self._template(conversation.variables(request))
        may_differ = (
            traits.takes_parts != traits.takes_parts_with_namespaces
            or request.cuts_after_tokenizing
            or (request.kv_transfer_params and request.kv_transfer_params.prompt_token_ids)
            or any(map(conversation.depends_on_release, request.messages))
        )
        return self.rules if may_differ else self.rules[:1]

    def chat(self, request: ChatRequest, rules: Rules) -> Chat:
        variables = conversation.variables(request)
        if "chat_template" in variables:
            raise Unrenderable("a chat template of their own")
        if (self._settings - _ALWAYS_PASSED).intersection(variables):
            raise Unrenderable("tokenizer settings in chat_template_kwargs")
        _, traits = self._template(variables)
        used = traits.variables | _ALWAYS_PASSED
        as_parts = (
            traits.takes_parts_with_namespaces if rules.follows_namespaces else traits.takes_parts
        )
        return Chat(
            {name: variables[name] for name in sorted(used.intersection(variables))},
            [conversation.message(each, rules, as_parts=as_parts) for each in request.messages],
        )

    def text(self, chat: Chat) -> str:
        source, traits = self._template(chat.variables)
        messages = chat.messages
        if not traits.knows_developer:
            messages = conversation.without_developer(messages)
        try:
            text: str = self._loaded.apply_chat_template(
                messages, chat_template=source, tokenize=False, **chat.variables
            )
        except Exception:  # A template can raise anything, and its error may quote the prompt.
            raise Unrenderable("messages that the chat template refuses") from None
        return text

    def uses_date(self, chat: Chat) -> bool:
        if _CLOCK not in self._template(chat.variables)[1].variables:
            return False
        try:
            self.text(Chat(chat.variables | {_CLOCK: "cannot be called"}, chat.messages))
        except Unrenderable:
            return True
        return False

    def tokens(self, prompt: str, how: Tokenizing, rules: Rules) -> Tokens:
        # Unless a side is named the tokenizer truncates, and keeps the tokens that it adds.
        most = None if how.truncation_side else how.truncate_prompt_tokens
        encoded = self._encode(prompt, how, most)
        added = encoded.get("special_tokens_mask", []) if rules.truncation_keeps_added else []
        return truncated(encoded["input_ids"], how, added)

    def _encode(self, text: str, how: Tokenizing, most: int | None) -> Mapping[str, list[int]]:
        if len(text) > limits.MAX_TOKENS:
            raise Malformed(f"a prompt of more than {limits.MAX_TOKENS:,} characters")
        try:
            with IN_USE:
                encoded: Mapping[str, list[int]] = self._loaded(
                    text,
                    add_special_tokens=how.add_special_tokens,
                    truncation=most is not None,
                    max_length=most,
                    return_special_tokens_mask=how.cuts_after_tokenizing,
                    return_attention_mask=False,
                    return_token_type_ids=False,
                    verbose=False,
                )
        except Exception:
            raise Unrenderable("text that the tokenizer refuses") from None
        return encoded

    def _template(self, variables: Json) -> tuple[str, Traits]:
        from kvaudit.evidence.requests.text.template import traits  # Jinja is slow to import.

        try:
            source = self._loaded.get_chat_template(self._given.template, variables.get("tools"))
        except ValueError:
            raise InputError(
                f"--tokenizer {self._given.name} has no default chat template. Pass the server's "
                "with --chat-template FILE"
            ) from None
        return source, traits(source)
