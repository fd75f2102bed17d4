"""From a request body to its tokens."""

from __future__ import annotations

from inspect import signature
from typing import TYPE_CHECKING, NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.request import Tokens, token_array
from kvaudit.evidence.requests.text import conversation
from kvaudit.evidence.requests.text.body import Json
from kvaudit.evidence.requests.text.protocol import ChatRequest, Tokenizing, Unrenderable
from kvaudit.evidence.requests.text.tokenizer import IN_USE, Tokenizer
from kvaudit.files import limits
from kvaudit.files.errors import Malformed

if TYPE_CHECKING:
    from kvaudit.evidence.requests.text.template import Traits

_ALWAYS_PASSED = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
_CLOCK = "strftime_now"


class Chat(NamedTuple):
    """All that a template is given."""

    variables: Json
    messages: list[Json]


class Renderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._given, self._loaded = tokenizer, tokenizer.loaded()
        self._settings = set(signature(self._loaded.apply_chat_template).parameters)

    def chat(self, request: ChatRequest) -> Chat:
        variables = conversation.variables(request)
        if "chat_template" in variables:
            raise Unrenderable("a chat template of their own")
        if (self._settings - _ALWAYS_PASSED).intersection(variables):
            raise Unrenderable("tokenizer settings in chat_template_kwargs")
        _, traits = self._template(variables)
        used = traits.variables | _ALWAYS_PASSED
        return Chat(
            {name: variables[name] for name in sorted(used.intersection(variables))},
            [conversation.message(each, as_parts=traits.takes_parts) for each in request.messages],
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
        except Exception:  # A template raises what it likes, and may quote the prompt.
            raise Unrenderable("messages that the chat template refuses") from None
        return text

    def reads_clock(self, chat: Chat) -> bool:
        if _CLOCK not in self._template(chat.variables)[1].variables:
            return False
        try:
            self.text(Chat(chat.variables | {_CLOCK: "cannot be called"}, chat.messages))
        except Unrenderable:
            return True
        return False

    def tokens(self, prompt: str | list[int], how: Tokenizing) -> Tokens:
        most, side = how.truncate_prompt_tokens, how.truncation_side
        # Unless a side is named the tokenizer truncates, and keeps the tokens that it adds.
        ids = (
            self._encode(prompt, how, None if side else most) if isinstance(prompt, str) else prompt
        )
        if most is not None:
            ids = ids[:most] if side == "right" else ids[-most:]
        return token_array(ids)

    def _encode(self, text: str, how: Tokenizing, most: int | None) -> list[int]:
        if len(text) > limits.MAX_TOKENS:
            raise Malformed(f"a prompt of more than {limits.MAX_TOKENS:,} characters")
        try:
            with IN_USE:
                ids: list[int] = self._loaded.encode(
                    text,
                    add_special_tokens=how.add_special_tokens,
                    truncation=most is not None,
                    max_length=most,
                    verbose=False,
                )
        except Exception:
            raise Unrenderable("text that the tokenizer refuses") from None
        return ids

    def _template(self, variables: Json) -> tuple[str, Traits]:
        from kvaudit.evidence.requests.text.template import traits  # Jinja is in the extra.

        try:
            source = self._loaded.get_chat_template(self._given.template, variables.get("tools"))
        except ValueError:
            raise InputError(
                f"--tokenizer {self._given.name} has no default chat template. Pass the server's "
                "with --chat-template FILE"
            ) from None
        return source, traits(source)
