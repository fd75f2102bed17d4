"""Parses lines that may be OpenAI request bodies.

To find requests that differ only in JSON key order, the parser hashes a few prefixes of each: the
tools with the system messages, each message with tool calls, and the whole request. Each prefix
gets a content digest, which ignores key order, and an order digest. Two requests make a pair if
they have the same content digest and different order digests.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from kvaudit.core.request import Location, Request, Tokens, token_array
from kvaudit.core.scope import Namespace
from kvaudit.evidence.requests.lines import LineParser, ReadOptions
from kvaudit.evidence.requests.record import FieldMap
from kvaudit.evidence.requests.text import endpoints, protocol
from kvaudit.evidence.requests.text.body import Body, find_body, looks_like_body
from kvaudit.evidence.requests.text.protocol import NAME_THE_RELEASE, Rules
from kvaudit.evidence.requests.text.renderer import Chat, Renderer, truncated
from kvaudit.files.errors import PARSE_ERRORS, Malformed
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import LOST_CHARACTER, members, refuse_huge, standardised

_PREAMBLE = ("system", "developer")


class _NeedsTokenizer(Exception):
    pass


class BodyParser(LineParser):
    """Without a tokenizer, it reads only the bodies whose prompts are token ids."""

    def __init__(self, file: str, options: ReadOptions) -> None:
        super().__init__(file, options)
        self._records = LineParser(file, replace(options, fields=FieldMap.of({})))

    @cached_property
    def _renderer(self) -> Renderer:
        if self._options.tokenizer is None:
            raise _NeedsTokenizer
        return Renderer(self._options.tokenizer)

    def requests(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Request]:
        return self._bodies(lines) if self._options.tokenizer else super().requests(lines)

    def _batch_or_body(self, line: bytes, location: Location) -> list[Request] | None:
        requests = super()._batch_or_body(line, location)
        if requests is None and not self._options.tokenizer:
            found = self.body(line, location)
            if found and not found[0].has_ids:
                with suppress(_NeedsTokenizer):
                    requests = self._requests(*found, line, location)
        return requests

    def _bodies(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Request]:
        for number, line in lines:
            location = Location(self._file, number)
            if self._skips_refused(line, location):
                continue
            try:
                found = self.body(line, location)
                requests = self._requests(*found, line, location) if found else None
            except PARSE_ERRORS as error:
                self._reject(line, location, error)
                continue
            if requests is None:
                yield from super().requests([(number, line)])
                continue
            yield from requests

    def body(self, line: bytes, location: Location) -> tuple[Body, Request] | None:
        """The line's body, and a request with its scope and any tokens that it gives as ids."""
        refuse_huge(line)
        fields, standard = self._options.fields, line
        try:
            members(line)
        except msgspec.DecodeError:
            standard = standardised(line)
        if "tokens" not in fields.paths and not looks_like_body(standard):
            return None
        normalised = fields.normalised(standard, self.tally.matched) if fields.paths else standard
        body = find_body(line, normalised, fields, self._options.adapter_paths)
        if body is None:
            return None
        without_text = self._records._parse_leniently(body.records[0], location)
        if standard != line and LOST_CHARACTER in repr(without_text.scope.fields):
            raise Malformed("a scope field holds half of a surrogate pair")
        without_text = self._with_producer(without_text, standard)
        without_text = self._with_serving(without_text, standard, location)
        if body.base_model:  # `model_doubts` reports several names, whether or not they share keys
            without_text = replace(
                without_text, producer=without_text.producer._replace(model=None)
            )
        self._file_tally.has_scope |= not CANONICAL.keys().isdisjoint(body.record)
        self._note_unread(body.unread_fields(standard), without_text.scope, location.line)
        return body, without_text

    def _requests(
        self, body: Body, without_text: Request, line: bytes, location: Location
    ) -> list[Request]:
        tally = self.tally.text
        if body.base_model:
            tally.note_base_model(body.base_model, location)
        if body.has_ids:
            return self._batch(without_text, body.records, location)
        try:
            prompts = self._prompts(body, without_text, line, location)
        except protocol.Unrenderable as cause:
            if not self._options.tokenizer:
                raise _NeedsTokenizer from None
            self._file_tally.has_object = True
            tally.count_unrendered(str(cause), location)
            return []
        if without_text.media or without_text.digests:
            raise Malformed("a request with media must give its prompt as token ids")
        if without_text.output_length and len(prompts) > 1:
            raise Malformed("output_tokens cannot be used with several prompts")
        if len(prompts) > 1:  # one count cannot be shared out among them
            serving = without_text.serving._replace(cached_tokens=None)
            without_text = replace(without_text, serving=serving)
        self._file_tally.requests += len(prompts)
        tally.rendered += len(prompts) if self._options.tokenizer else 0
        # Keep one request for each distinct rendering, since any release may have served it.
        renderings = [
            list({each.tobytes(): each for each in prompt}.values()) for prompt in prompts
        ]
        if differing := sum(len(each) > 1 for each in renderings):
            tally.count_by_release(location, differing)
        return [
            replace(without_text, tokens=np.concatenate((each, without_text.tokens)))
            for each in chain.from_iterable(renderings)
        ]

    def _prompts(
        self, body: Body, without_text: Request, line: bytes, location: Location
    ) -> list[list[Tokens]]:
        """For each prompt, the tokens that the releases give it."""
        request = endpoints.parse(body)
        if isinstance(request, protocol.CompletionRequest):
            return [
                self._tokens(prompt, request, self._renderer.rules)
                if isinstance(prompt, str)
                else [truncated(prompt, request)]
                for prompt in request.prompts()
            ]
        return [self._chat_tokens(request, without_text, line, location)]

    def _chat_tokens(
        self, request: protocol.ChatRequest, without_text: Request, line: bytes, location: Location
    ) -> list[Tokens]:
        renderer, tally = self._renderer, self.tally.text
        found: list[Tokens] = []
        chats: list[Chat] = []
        served_by: list[list[Rules]] = []
        for rules in renderer.rules_for(request):
            chat, ids = renderer.chat(request, rules), request.forwarded_ids(rules)
            tally.ignored_ids |= bool(ids and rules.ignores_forwarded_ids)
            if ids and not rules.ignores_forwarded_ids:
                found.append(token_array(ids))
            elif chat in chats:
                served_by[chats.index(chat)].append(rules)
            else:
                chats.append(chat)
                served_by.append([rules])
        rendered, failure = [], None
        for chat, releases in zip(chats, served_by, strict=True):
            try:
                found += self._tokens(renderer.text(chat), request, releases)
                rendered.append(chat)
            except protocol.Unrenderable as cause:
                failure = cause
        if failure and not found:
            raise failure
        if failure:
            tally.count_unrendered(
                f"{failure} under some vLLM releases ({NAME_THE_RELEASE})", location
            )
        if rendered:
            tally.dated += any(map(renderer.uses_date, rendered))
            tally.order_digests += order_digests(rendered[0], without_text.scope.namespace, line)
        return found

    def _tokens(
        self, prompt: str, how: protocol.Tokenizing, releases: Sequence[Rules]
    ) -> list[Tokens]:
        """Only truncation differs among releases here, so a text is nearly always encoded once."""
        distinct = {how.cuts_after_tokenizing and r.truncation_keeps_added: r for r in releases}
        return [self._renderer.tokens(prompt, how, rules) for rules in distinct.values()]


def line_digest(line: bytes) -> int:
    return int.from_bytes(xxh3_64_digest(line), "little")


def order_digests(chat: Chat, namespace: Namespace, line: bytes) -> bytes:
    owner = repr((*namespace[:3], sorted(namespace.tags or ()))).encode(errors="replace")
    content, order = xxh3_64(owner), xxh3_64(owner)
    content.update(json.dumps(chat.variables, sort_keys=True).encode())
    has_order = needs_prefix = any(isinstance(v, dict | list) for v in chat.variables.values())
    order.update(json.dumps(chat.variables).encode())
    prefixes = []
    for message in chat.messages:
        if needs_prefix and message["role"] not in _PREAMBLE:
            prefixes.append(content.digest() + order.digest())
            needs_prefix = False
        content.update(json.dumps(message, sort_keys=True).encode())
        if free := _free_form(message):
            order.update(json.dumps(free).encode())
            has_order = needs_prefix = True
    if not has_order:
        return b""
    order.update(b"whole")
    prefixes.append(content.digest() + order.digest())
    digest = xxh3_64_digest(line)
    return b"".join(prefix + digest for prefix in prefixes)


def _free_form(message: dict[str, Any]) -> list[Any]:
    """The objects in a message whose keys keep the client's order."""
    parts = message["content"] if isinstance(message["content"], list) else ()
    return [*message.get("tool_calls", ()), *(part for part in parts if len(part) > 2)]
