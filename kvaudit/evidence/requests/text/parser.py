"""From lines to requests, where a line may be a request body."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import msgspec
import numpy as np

from kvaudit.core.request import Location, Request, Tokens, token_array
from kvaudit.evidence.requests.lines import LineParser, Reading
from kvaudit.evidence.requests.mapping import FieldMap
from kvaudit.evidence.requests.text import protocol
from kvaudit.evidence.requests.text.body import Body, find_body, looks_like_body
from kvaudit.evidence.requests.text.renderer import Renderer
from kvaudit.evidence.requests.text.spellings import spellings
from kvaudit.evidence.requests.text.tokenizer import Tokenizer
from kvaudit.files.errors import PARSE_ERRORS, Malformed
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import LOST_CHARACTER, members, refuse_huge, standardised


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
            self._own.requests += len(requests)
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
            return [bare]
        try:
            prompts = self._prompts(body, bare, line)
        except protocol.Unrenderable as cause:
            tally.leave_out(str(cause), location)
            return []
        if bare.media or bare.digests:
            raise Malformed("media need the prompt's token ids")
        if bare.output_length and len(prompts) > 1:
            raise Malformed("output_tokens cannot follow several prompts")
        tally.rendered += len(prompts)
        return [replace(bare, tokens=np.concatenate((each, bare.tokens))) for each in prompts]

    def _prompts(self, body: Body, bare: Request, line: bytes) -> list[Tokens]:
        request, renderer = protocol.parse(body), self._renderer
        if isinstance(request, protocol.CompletionRequest):
            return [renderer.tokens(prompt, request) for prompt in request.prompts()]
        chat = renderer.chat(request)
        # A prefill server hands on its tokens, and the decode server renders nothing.
        if request.kv_transfer_params and (ids := request.kv_transfer_params.prompt_token_ids):
            return [token_array(ids)]
        tokens = renderer.tokens(renderer.text(chat), request)
        self.tally.text.dated += renderer.reads_clock(chat)
        self.tally.text.spellings += spellings(chat, bare.scope.namespace, line)
        return [tokens]


def parser_for(file: str, reading: Reading) -> LineParser:
    tokenizer = reading.tokenizer
    return BodyParser(file, reading, tokenizer) if tokenizer else LineParser(file, reading)
