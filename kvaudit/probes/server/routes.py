"""The routes that take a prompt: what to send to each, and where it counts cached tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

Body = dict[str, Any]


class Route(NamedTuple):
    name: str
    path: str
    body: Callable[[str], Body]
    """Asks for one output token after a prompt."""
    count_path: tuple[str, ...]
    """The keys that lead to the count, under `usage`. Empty if the route has no count."""
    only_when_named: bool = False

    @property
    def reader(self) -> Route:
        """The route that shows whether this one cached a prompt."""
        return self if self.count_path else ROUTES["completions"]


def _completion(prompt: str) -> Body:
    return {"prompt": prompt, "max_tokens": 1}


def _chat(prompt: str) -> Body:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1}


def _response(prompt: str) -> Body:
    return {"input": prompt, "max_output_tokens": 1, "store": False}


def _scoring(prompt: str) -> Body:
    return {"query": prompt, "items": ["."], "label_token_ids": [1]}


_OPENAI_COUNT = ("prompt_tokens_details", "cached_tokens")

ROUTES = {
    route.name: route
    for route in (
        Route("completions", "/v1/completions", _completion, _OPENAI_COUNT),
        Route("chat", "/v1/chat/completions", _chat, _OPENAI_COUNT),
        Route("responses", "/v1/responses", _response, ("input_tokens_details", "cached_tokens")),
        Route("messages", "/v1/messages", _chat, ("cache_read_input_tokens",)),
        # A gateway may pass this path on to Cohere's own service.
        Route("cohere", "/cohere/v2/chat", _chat, ("cached_tokens",), only_when_named=True),
        Route("scoring", "/generative_scoring", _scoring, ()),
    )
}
