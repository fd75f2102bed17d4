"""Sends requests to the one server under test, within limits of number, time and size."""

from __future__ import annotations

import asyncio
import base64
import html
import re
import ssl
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from typing import Any, NamedTuple
from urllib.parse import unquote

import httpx
import msgspec

from kvaudit.core.errors import InputError

MAX_ANSWER_BYTES = 4 << 20
RETRY_SECONDS = (0.25, 0.5, 1.0, 2.0)
"""The wait before each retry, unless the server names one."""
MAX_RETRY_SECONDS = 10.0
_MAX_QUOTED_CHARACTERS = 200
_MAX_SEARCHED_CHARACTERS = 4000
_SECRET_PIECE_LENGTH = 8
_HEADERS = {
    "accept": "application/json",
    # Without compression, the limit on an answer's size also limits memory.
    "accept-encoding": "identity",
    # Many load balancers choose a replica for each connection, and not for each request.
    "connection": "close",
    "user-agent": "kvaudit",
}


class ApiKey(NamedTuple):
    variable: str
    """The environment variable that holds it."""
    value: str
    """Empty if the variable is not set."""

    def __repr__(self) -> str:
        return f"${self.variable}"


class Answer(NamedTuple):
    body: dict[str, Any]
    may_be_a_repeat: bool
    """Whether an earlier try failed after it may have reached the cache."""


class RequestFailed(Exception):
    """Its message is a clause for a report, and holds no secret."""


class Refused(RequestFailed):
    """The server turned down this request, and may still take others."""


class NotFound(Refused):
    pass


class KeyRefused(Refused):
    pass


class OutOfRequests(RequestFailed):
    pass


class _Retry(RequestFailed):
    def __init__(self, reason: str, response: httpx.Response | None = None) -> None:
        super().__init__(reason)
        asked = response.headers.get("retry-after", "") if response else ""
        self.seconds = min(float(asked), MAX_RETRY_SECONDS) if asked.isdecimal() else None
        status = response.status_code if response else None
        self.was_turned_away = status == 429 or (status == 503 and bool(asked))


def base_url(text: str) -> str:
    """The URL that route paths follow. No error repeats it, since it may hold a key."""
    example = "such as http://127.0.0.1:8000"
    try:
        url = httpx.URL(text.strip())
        host = url.host
    except (httpx.InvalidURL, UnicodeError):
        raise InputError(f"--server takes a URL, {example}") from None
    if url.scheme not in ("http", "https") or not host or (url.port or 0) > 65535:
        raise InputError(f"--server takes an http or https URL, {example}")
    if url.userinfo or url.query or url.fragment:
        raise InputError(
            "--server takes a URL without a user, a password or a query. "
            "Put the API key in OPENAI_API_KEY"
        )
    return str(url).rstrip("/?#").removesuffix("/v1")


class Client:
    def __init__(
        self,
        url: str,
        *,
        max_requests: int,
        concurrency: int,
        timeout: float,
        secrets: Iterable[str],
    ) -> None:
        self.url, self.sent = url, 0
        self._max_requests, self._timeout = max_requests, timeout
        self._slots = asyncio.Semaphore(concurrency)
        self._secret_pieces = {piece for secret in secrets if secret for piece in _pieces(secret)}
        # Unlike httpx's client, it has no proxy, which would see the keys, and no redirects. Nor
        # does it keep cookies, which could tie both tenants to one session or one replica.
        self._http = httpx.AsyncHTTPTransport(
            verify=ssl.create_default_context(), limits=httpx.Limits(max_connections=concurrency)
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def ask(self, path: str, key: ApiKey, body: dict[str, Any] | None = None) -> Answer:
        """POSTs the body, or GETs the path if there is none."""
        waits, may_be_a_repeat = iter(RETRY_SECONDS), False
        while True:
            try:
                return Answer(await self._ask_once(path, key, body), may_be_a_repeat)
            except _Retry as retry:
                if (wait := next(waits, None)) is None:
                    raise RequestFailed(f"{retry}, {len(RETRY_SECONDS) + 1} times") from None
                may_be_a_repeat |= not retry.was_turned_away
                await asyncio.sleep(wait if retry.seconds is None else retry.seconds)

    def hide_secrets(self, text: str) -> str:
        """Masks each word of the server's that holds a key or a salt, or a long part of one."""
        return re.sub(r"\S+", lambda word: "***" if self._may_be_secret(word[0]) else word[0], text)

    def _may_be_secret(self, word: str) -> bool:
        if len(word) > _MAX_SEARCHED_CHARACTERS:
            return True
        unescaped = unquote(re.sub(r"\\(?:u00|x)", "%", html.unescape(word)))
        both = f"{word} {unescaped}".lower()
        return any(piece in both for piece in self._secret_pieces)

    async def _ask_once(self, path: str, key: ApiKey, body: Any) -> dict[str, Any]:
        async with self._slots:
            if self.sent >= self._max_requests:
                raise OutOfRequests(f"the run reached --max-requests {self._max_requests:,}")
            self.sent += 1
            try:
                exchange = self._exchange(path, key, body)
                response, data = await asyncio.wait_for(exchange, self._timeout)
            except asyncio.TimeoutError:
                reason = f"{path} gave no whole answer within --timeout {self._timeout:g} seconds"
                raise RequestFailed(reason) from None
            except httpx.ConnectError as error:
                raise RequestFailed(f"the connection failed: {self._quote(error)}") from None
            except (httpx.HTTPError, ssl.SSLError) as error:
                raise _Retry(f"the connection broke on {path}: {self._quote(error)}") from None
        answer = _json_object(data)
        if not response.is_success:
            raise self._failure(path, key, response, answer)
        if answer is None:
            raise RequestFailed(f"{path} did not answer with a JSON object")
        return answer

    async def _exchange(self, path: str, key: ApiKey, body: Any) -> tuple[httpx.Response, bytes]:
        headers = {"authorization": f"Bearer {key.value}"} if key.value else {}
        method, data = "GET" if body is None else "POST", bytearray()
        request = httpx.Request(method, self.url + path, json=body, headers=_HEADERS | headers)
        async with aclosing(await self._http.handle_async_request(request)) as answer:
            async for chunk in answer.aiter_raw():
                data += chunk
                if len(data) > MAX_ANSWER_BYTES:
                    raise RequestFailed(f"{path} sent more than {MAX_ANSWER_BYTES >> 20} MiB")
        return answer, bytes(data)

    def _failure(
        self, path: str, key: ApiKey, response: httpx.Response, answer: dict[str, Any] | None
    ) -> RequestFailed:
        status = response.status_code
        reason = f"{path} answered {status}"
        if status in (401, 403):
            problem = "holds a key that the server refuses" if key.value else "is not set"
            return KeyRefused(f"{reason}: {key.variable} {problem}")
        if response.is_redirect:
            place = self._quote(response.headers.get("location", "").partition("?")[0])
            return RequestFailed(f"{path} redirects to {place}, and kvaudit follows no redirect")
        if message := _error_message(answer):
            reason += f" ({self._quote(message)})"
        if status in (408, 429) or response.is_server_error:
            return _Retry(reason, response)
        return NotFound(reason) if status in (404, 405) else Refused(reason)

    def _quote(self, said: object) -> str:
        words = " ".join((str(said) or type(said).__name__)[:_MAX_SEARCHED_CHARACTERS].split())
        return self.hide_secrets(words)[:_MAX_QUOTED_CHARACTERS]


def _pieces(secret: str) -> Iterator[str]:
    """Each short substring of a secret: as it is, in hex and in base64."""
    data, size = secret.encode(), _SECRET_PIECE_LENGTH
    for start in range(max(len(data) - size, 0) + 1):
        piece = data[start : start + size]
        yield piece.decode().lower()
        if len(piece) == size:
            yield piece.hex()
            for encode in base64.b64encode, base64.urlsafe_b64encode:
                yield encode(piece[:6]).decode().lower()  # six bytes need no padding


def _json_object(data: bytes) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _error_message(answer: Any) -> str:
    while isinstance(answer, dict):
        answer = answer.get("error") or answer.get("message") or answer.get("detail")
    return answer if isinstance(answer, str) else ""
