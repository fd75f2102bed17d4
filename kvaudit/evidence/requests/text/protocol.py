"""The fields of a request body that its tokens depend on, and the rules that releases differ in."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from kvaudit.evidence.requests.text.body import Json
from kvaudit.files.errors import Malformed

TokenIds = list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]
BILLING_HEADER = "x-anthropic-billing-header"
NOT_TEXT = "an image, audio or other content that is not text"
NAME_THE_RELEASE = "name the oldest release as vllm@RELEASE with --from, or --engine for LMCache"
FORWARDED_IDS = (
    "kv_transfer_params.prompt_token_ids was ignored, as vLLM does by default from 0.36. If the "
    "server reuses those ids, log them as the request's tokens."
)


class Rules(NamedTuple):
    drops_billing_line: bool
    """A system message loses a first line that starts with `x-anthropic-billing-header`."""
    renders_for_echo: bool
    """With `echo`, the messages are rendered even if token ids were forwarded."""
    follows_namespaces: bool
    """vLLM follows `messages` into a Jinja namespace when it detects the content format."""
    renders_for_prompt_text: bool
    """With `return_prompt_text`, the messages are rendered even if token ids were forwarded."""
    refusal_is_content: bool
    """An assistant message without content gets its `refusal` as content."""
    truncation_keeps_added: bool
    """With `truncation_side`, the special tokens that the tokenizer added are kept."""
    ignores_forwarded_ids: bool
    """Forwarded token ids are ignored, unless a connector or `--enable-prompt-token-ids` is set."""


class Unrenderable(Exception):
    """The engine's tokens cannot be known. The message completes "requests with ...".

    It must not quote the request.
    """


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"
    defer_loading: bool | None = None


class Message(msgspec.Struct):
    role: str
    content: str | list[str | Json] | None = None
    name: Any = None
    task: Any = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: Any = None
    tool_calls: list[Json] | None = None
    tool_call_id: Any = msgspec.UNSET
    tools: list[Json] | None = None


class _Transfer(msgspec.Struct):
    prompt_token_ids: TokenIds | None = None


class Tokenizing(msgspec.Struct):
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    @property
    def cuts_after_tokenizing(self) -> bool:
        return None not in (self.truncate_prompt_tokens, self.truncation_side)


class ChatRequest(Tokenizing, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    add_special_tokens: bool = False
    tools: list[Tool] | None = None
    documents: list[dict[str, str]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    kv_transfer_params: _Transfer | None = None
    echo: Any = None
    return_prompt_text: Any = None

    def forwarded_ids(self, rules: Rules) -> list[int] | None:
        """The token ids from a prefill server. A decode server uses them instead of rendering."""
        is_rendered = (rules.renders_for_echo and _is_set(self.echo)) or (
            rules.renders_for_prompt_text and _is_set(self.return_prompt_text)
        )
        given = self.kv_transfer_params
        return None if is_rendered or not given else given.prompt_token_ids


def _is_set(flag: Any) -> bool:
    """The server also takes 1, "true" and "yes" for true."""
    return flag == 1 or str(flag).lower() in ("1", "on", "t", "true", "y", "yes")


class CompletionRequest(Tokenizing, kw_only=True):
    prompt: str | Annotated[list[Any], msgspec.Meta(min_length=1)]

    def prompts(self) -> list[str] | list[list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        if all(isinstance(each, str) for each in self.prompt):
            return self.prompt
        lists = self.prompt if isinstance(self.prompt[0], list) else [self.prompt]
        try:
            return msgspec.convert(lists, list[TokenIds])
        except msgspec.ValidationError:
            raise Malformed("prompt: expected text, token ids, or a list of either") from None
