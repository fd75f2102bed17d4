"""S3, and the servers that speak its protocol."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from itertools import product
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import SplitResult, urlsplit

from obstore.exceptions import BaseError, GenericError
from obstore.store import S3Store

from kvaudit.core.errors import InputError
from kvaudit.files.walk import File
from kvaudit.stores.remote.server import (
    HOST,
    TIMEOUT_SECONDS,
    UNREACHABLE,
    Renamed,
    Server,
    check_address,
)

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

T = TypeVar("T")
R = TypeVar("R")

USAGE = "s3://BUCKET[/PREFIX]. AWS_ENDPOINT_URL names a server other than AWS"
URL = re.compile(r"s3://[\w.-]+(?:/[^/?\x00-\x1f]+)*/?")

CONCURRENCY = 16
_PAGE = 1000
_LONGEST_KEY = 1024
_UNWRITABLE = re.compile(r"(?:^|/)\.{0,2}(?:/|$)|[\x00-\x1f\x7f]")
"""obstore drops a slash at either end of a key, and refuses the rest of these."""
_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)
_SETTINGS = {
    r"AWS_ENDPOINT(_URL(_S3)?)?": (
        rf"https?://{HOST}(:\d+)?(/[\w./~%-]*)?",
        "must have the form http://HOST[:PORT], or the same with https://",
    ),
    r"AWS_(DEFAULT_)?REGION": (r"[\w.-]*", "must be the name of a region, such as us-east-1"),
    r"AWS_(ACCESS_KEY_ID|(SESSION_)?TOKEN)": (r"[ -~]*", "holds a line break or an odd character"),
}
"""By variable, its form and the complaint. obstore crashes on any other value."""
_NO_CREDENTIALS = "no credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_CAUSES = {
    r"NoSuchBucket": "the bucket does not exist",
    r"status code: 40[13]|AccessDenied": "the server refused access. Check AWS_ACCESS_KEY_ID, "
    "AWS_SECRET_ACCESS_KEY and the bucket's policy",
    r"redirect|AuthorizationHeaderMalformed": "the bucket is in another region. Set AWS_REGION",
    r"status code: 5\d\d": "the server failed. It may be full or overloaded: see --rate",
    r"status code: |DeleteObjects request failed": "the server refused a request",
    r"empty path segment|illegal character": "the bucket has a key with // or a control character, "
    "which kvaudit cannot list. Name a prefix without it",
    r"latest/api/token": _NO_CREDENTIALS,
}


class Client(Server):
    is_bucket = True

    def __init__(self, url: SplitResult, rate: float | None) -> None:
        super().__init__(rate)
        self._prefix, settings = url.path.strip("/"), os.environ
        self.label = f"s3://{url.netloc}/{self._prefix}".rstrip("/")
        endpoint = _checked_endpoint()
        self.identities = [f"{self.label} {endpoint.rstrip('/')}"]
        # Without credentials obstore asks the metadata service, whatever this variable says.
        skips_metadata = settings.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        if skips_metadata and not any(map(settings.get, _CREDENTIALS)):
            raise self._failed(_NO_CREDENTIALS)
        try:
            self._store = S3Store(
                url.netloc,
                prefix=self._prefix or None,
                client_options={"allow_http": True, "timeout": timedelta(seconds=TIMEOUT_SECONDS)},
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=10)},
            )
        except (BaseError, ValueError):
            raise InputError("the URL's prefix or an AWS_* variable is not valid") from None

    def names(self, prefix: str = "") -> Iterator[list[str]]:
        return ([each["path"] for each in page] for page in self._pages(prefix))

    def files(self, wanted: Callable[[str], bool], prefix: str = "") -> Iterator[File]:
        for page in self._pages(prefix):
            for each in page:
                if wanted(each["path"]):
                    time = each["last_modified"].timestamp()
                    yield File(each["path"], each["size"], 0, False, time)

    def sizes(self, names: Sequence[str]) -> list[int | None]:
        return [head["size"] if head else None for head in self._each(self._head, names)]

    def read(self, names: Sequence[str], start: int, length: int | None) -> list[bytes | None]:
        options: GetOptions = {}
        if length is not None:
            options["range"] = start, start + length
        elif start:
            options["range"] = {"suffix": -start} if start < 0 else {"offset": start}

        def get(name: str) -> bytes | None:
            try:
                return bytes(self._store.get(name, options=options).bytes())
            except FileNotFoundError:
                return None
            except GenericError as error:
                if "status code: 416" not in str(error):
                    raise
                return b""  # the object ends before `start`

        return self._each(get, names)

    def rename(self, moves: Sequence[tuple[str, str]]) -> list[Renamed]:
        outcomes = self._each(self._copy, moves, cost=2)
        copied = zip(moves, outcomes, strict=True)
        self.delete([old for (old, _), outcome in copied if outcome is Renamed.DONE])
        return outcomes

    def delete(self, names: Sequence[str]) -> None:
        # A server may delete a request's keys one by one, and must do so within the timeout.
        for batch in self._paced(names, 10 * CONCURRENCY):
            with self._reporting():
                self._store.delete(list(batch))

    def can_hold(self, name: str) -> bool:
        size = len(f"{self._prefix}/{name}".lstrip("/").encode())
        return size <= _LONGEST_KEY and not _UNWRITABLE.search(name)

    def keeps_deleted(self, names: Sequence[str]) -> bool:
        heads = self._each(self._head, [*names[:1], *names[-1:]])
        return any(head and head["version"] not in (None, "null") for head in heads)

    def _copy(self, move: tuple[str, str]) -> Renamed:
        """Not every server can copy on condition that the new name is free, so this looks first."""
        old, new = move
        if self._head(new):
            return Renamed.TAKEN
        try:
            self._store.copy(old, new)
        except (BaseError, FileNotFoundError) as error:
            # Servers differ in which of these they answer for a missing source.
            if not re.search("status code: 40[04]", str(error)) or self._head(old):
                raise
            return Renamed.GONE
        return Renamed.DONE

    def _head(self, name: str) -> ObjectMeta | None:
        try:
            return self._store.head(name)
        except FileNotFoundError:
            return None

    def _pages(self, prefix: str) -> Iterator[Sequence[ObjectMeta]]:
        with self._reporting():
            for page in self._store.list(prefix or None, chunk_size=_PAGE):
                yield page
                self._wait()

    def _each(self, request: Callable[[T], R], items: Sequence[T], cost: int = 1) -> list[R]:
        pool = ThreadPoolExecutor(CONCURRENCY)
        try:
            with self._reporting():
                batches = self._paced(items, _PAGE, cost)
                return [answer for batch in batches for answer in pool.map(request, batch)]
        finally:
            pool.shutdown(cancel_futures=True)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            causes = (cause for sign, cause in _CAUSES.items() if re.search(sign, str(error)))
            raise self._failed(next(causes, UNREACHABLE)) from None


def _checked_endpoint() -> str:
    """Checks the AWS_* variables, and returns the server that they name. Empty for AWS itself."""
    for (name, value), (names, (form, complaint)) in product(os.environ.items(), _SETTINGS.items()):
        if re.fullmatch(names, name) and not re.fullmatch(form, value, re.ASCII):
            raise InputError(f"{name} {complaint}")
    for name in filter(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")):
        try:
            check_address(urlsplit(os.environ[name]))
        except ValueError:
            raise InputError(f"{name}: the host or port is not valid") from None
        return os.environ[name]
    return ""
