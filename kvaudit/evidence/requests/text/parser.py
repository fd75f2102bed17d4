"""From lines to requests, where a line may be a request body.

To find requests that differ only in the order of their JSON keys, each leaves a few digests: of its
tools with its system messages, of each message with tool calls, and of all of it. Digests with one
meaning and two spellings make a pair.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from kvaudit.core.request import Location, Request, Tokens, token_array
from kvaudit.core.scope import Namespace
from kvaudit.evidence.requests.lines import LineParser, Reading
from kvaudit.evidence.requests.record import FieldMap
from kvaudit.evidence.requests.text import protocol
from kvaudit.evidence.requests.text.body import Body, find_body, looks_like_body
from kvaudit.evidence.requests.text.protocol import NAME_THE_RELEASE, Rules
from kvaudit.evidence.requests.text.renderer import Chat, Renderer, Tokenizer
from kvaudit.files.errors import PARSE_ERRORS, Malformed
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import LOST_CHARACTER, members, refuse_huge, standardised

_PREAMBLE = ("system", "developer")


class BodyParser(LineParser):
    def __init__(self, file: str, reading: Reading, tokenizer: Tokenizer) -> None:
        super().__init__(file, reading)
        self._renderer = Renderer(tokenizer)
        self._records = LineParser(file, replace(reading, fields=FieldMap.of({})))

    def requests(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Request]:
        for number, line in lines:
            location = Location(self._file, number)
            try:
                found = self.body(line, location)
                requests = self._requests(*found, line, location) if found else None
            except PARSE_ERRORS as error:
                self._reject(line, location, error)
                continue
            if requests is None:
                yield from super().requests([(number, line)])
                continue
            self._own.has_object = True
            yield from requests

    def body(self, line: bytes, location: Location) -> tuple[Body, Request] | None:
        """The line's body, and the request of its record: a scope, and any tokens given as ids."""
        refuse_huge(line)
        fields, standard = self._reading.fields, line
        try:
            members(line)
        except msgspec.DecodeError:
            standard = standardised(line)
        if "tokens" not in fields.paths and not looks_like_body(standard):
            return None
        respelled = fields.respelled(standard, self.tally.matched) if fields.paths else standard
        body = find_body(line, respelled, fields, self._reading.adapter_paths)
        if body is None:
            return None
        bare = self._records._parse_leniently(body.text, location)
        if standard != line and LOST_CHARACTER in repr(bare.scope.fields):
            raise Malformed("a scope field holds half of a surrogate pair")
        bare = self._with_producer(bare, standard)
        if body.base_model:  # several names in bodies are a doubt whether they share keys or not
            bare = replace(bare, producer=bare.producer._replace(model=None))
        self._own.has_scope |= not CANONICAL.keys().isdisjoint(body.record)
        self._weigh(body.strangers(standard), bare.scope, location.line)
        return body, bare

    def _requests(
        self, body: Body, bare: Request, line: bytes, location: Location
    ) -> list[Request]:
        tally = self.tally.text
        if body.base_model:
            tally.take_for_base(body.base_model, location)
        if body.has_ids:
            self._own.requests += 1
            return [bare]
        try:
            prompts = self._prompts(body, bare, line, location)
        except protocol.Unrenderable as cause:
            tally.leave_out(str(cause), location)
            return []
        if bare.media or bare.digests:
            raise Malformed("a request with media must give its prompt as token ids")
        if bare.output_length and len(prompts) > 1:
            raise Malformed("output_tokens cannot be used with several prompts")
        self._own.requests += len(prompts)
        tally.rendered += len(prompts)
        # A request claims its keys under each release that may have served it.
        renderings = [
            list({each.tobytes(): each for each in prompt}.values()) for prompt in prompts
        ]
        if differing := sum(len(each) > 1 for each in renderings):
            tally.count_by_release(location, differing)
        return [
            replace(bare, tokens=np.concatenate((each, bare.tokens)))
            for each in chain.from_iterable(renderings)
        ]

    def _prompts(
        self, body: Body, bare: Request, line: bytes, location: Location
    ) -> list[list[Tokens]]:
        """For each prompt, the tokens that the releases give it."""
        request = protocol.parse(body)
        if isinstance(request, protocol.CompletionRequest):
            return [
                self._tokens(prompt, request, self._renderer.rules) for prompt in request.prompts()
            ]
        return [self._chat_tokens(request, bare, line, location)]

    def _chat_tokens(
        self, request: protocol.ChatRequest, bare: Request, line: bytes, location: Location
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
            tally.leave_out(f"{failure} under some vLLM releases ({NAME_THE_RELEASE})", location)
        if rendered:
            tally.dated += any(map(renderer.reads_clock, rendered))
            tally.spellings += spellings(rendered[0], bare.scope.namespace, line)
        return found

    def _tokens(
        self, prompt: str | list[int], how: protocol.Tokenizing, releases: Sequence[Rules]
    ) -> list[Tokens]:
        """Only truncation differs among releases here, so a text is nearly always encoded once."""
        distinct = {how.cuts_after_tokenizing and r.truncation_keeps_added: r for r in releases}
        return [self._renderer.tokens(prompt, how, rules) for rules in distinct.values()]


def parser_for(file: str, reading: Reading) -> LineParser:
    tokenizer = reading.tokenizer
    return BodyParser(file, reading, tokenizer) if tokenizer else LineParser(file, reading)


def line_digest(line: bytes) -> int:
    return int.from_bytes(xxh3_64_digest(line), "little")


def spellings(chat: Chat, namespace: Namespace, line: bytes) -> bytes:
    owner = repr((*namespace[:3], sorted(namespace.tags or ()))).encode(errors="replace")
    meaning, spelling = xxh3_64(owner), xxh3_64(owner)
    meaning.update(json.dumps(chat.variables, sort_keys=True).encode())
    has_order = is_due = any(isinstance(v, dict | list) for v in chat.variables.values())
    spelling.update(json.dumps(chat.variables).encode())
    prefixes = []
    for message in chat.messages:
        if is_due and message["role"] not in _PREAMBLE:
            prefixes.append(meaning.digest() + spelling.digest())
            is_due = False
        meaning.update(json.dumps(message, sort_keys=True).encode())
        if free := _free_form(message):
            spelling.update(json.dumps(free).encode())
            has_order = is_due = True
    if not has_order:
        return b""
    spelling.update(b"whole")
    prefixes.append(meaning.digest() + spelling.digest())
    digest = xxh3_64_digest(line)
    return b"".join(prefix + digest for prefix in prefixes)


def _free_form(message: dict[str, Any]) -> list[Any]:
    """The objects in it whose keys come in the client's order."""
    parts = message["content"] if isinstance(message["content"], list) else ()
    return [*message.get("tool_calls", ()), *(part for part in parts if len(part) > 2)]
