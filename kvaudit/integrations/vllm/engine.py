"""The parts of an `LLM` that a snapshot reads, and the set-ups that it refuses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from kvaudit.core.errors import InputError
from kvaudit.core.request import Request, token_array
from kvaudit.core.scheme import Scheme
from kvaudit.schemes import get_scheme
from kvaudit.schemes.releases import Release

RELEASES = ("0.30", "0.31")
"""vLLM has no public way to its pool, so only releases that the tests run are accepted."""

_GROUP_BYTES = 4
_SPLITS = ("tensor", "pipeline", "data", "prefill_context", "decode_context")
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


def refusal(why: str) -> InputError:
    return InputError(f"cannot take a snapshot of this vLLM engine: {why}")


@contextmanager
def known_internals() -> Iterator[None]:
    """A fork or a plugin may give a supported release number to other internals."""
    try:
        yield
    except AttributeError as error:
        raise refusal(f"it is not built as the published releases are ({error})") from None


class Engine:
    """Raises InputError unless one scheduler and one worker, both here, keep one kind of page."""

    def __init__(self, llm: Any) -> None:
        if not hasattr(llm, "llm_engine"):
            raise refusal(f"a vllm.LLM is needed, and this is a {type(llm).__name__}")
        release = _release()
        core = getattr(llm.llm_engine.engine_core, "engine_core", None)
        if core is None:
            raise refusal(
                "it runs in another process. Set VLLM_ENABLE_V1_MULTIPROCESSING=0 before it starts"
            )
        self.config, self._scheduler = core.vllm_config, core.scheduler
        _check_config(self.config)
        self.pool = self._scheduler.kv_cache_manager.block_pool
        self.group = _only_group(self._scheduler.kv_cache_config.kv_cache_groups)
        self.block_size: int = self.group.kv_cache_spec.block_size
        if self.pool.hash_block_size != self.block_size:
            raise refusal(
                f"a hash covers {self.pool.hash_block_size} tokens and a page {self.block_size}"
            )
        self.scheme = _scheme(release, self.config.cache_config.prefix_caching_hash_algo)

    def require_idle(self) -> None:
        """A block has its hash before its page is written, and until the page is overwritten."""
        if count := len(self._scheduler.requests):
            raise refusal(
                f"it has requests in flight ({count}). Step it until they and their transfers end"
            )

    def live(self) -> dict[bytes, list[int]]:
        """The physical blocks under each hash, in the order they were stored."""
        return {
            key[:-_GROUP_BYTES]: list(held) if isinstance(held, dict) else [held.block_id]
            for key, held in self.pool.cached_block_hash_to_block._cache.items()
        }

    def key_of(self, row: int) -> bytes | None:
        key: bytes | None = self.pool.blocks[row].block_hash
        return key and key[:-_GROUP_BYTES]


def _release() -> str:
    version = str(import_module("vllm").__version__)
    with suppress(ValueError):
        release = Release.parse(version)
        if f"{release.major}.{release.minor}" in RELEASES:
            return version
    raise refusal(f"it is release {version}, and only {' and '.join(RELEASES)} are supported")


def _check_config(config: Any) -> None:
    if not config.cache_config.enable_prefix_caching:
        raise refusal("prefix caching is off, so its pages have no keys")
    for split in _SPLITS:
        if (size := getattr(config.parallel_config, f"{split}_parallel_size")) != 1:
            raise refusal(f"{split}_parallel_size is {size}, so no one process has all its pages")
    executor = config.parallel_config.distributed_executor_backend
    if executor not in ("uni", "external_launcher"):
        raise refusal("its worker is in another process. Pass distributed_executor_backend='uni'")
    drafter = config.speculative_config
    if drafter is not None and drafter.method not in _DRAFTERS_WITHOUT_KV:
        raise refusal(f"speculative decoding by {drafter.method} adds a drafter's KV to its pages")


def _only_group(groups: list[Any]) -> Any:
    if len(groups) != 1:
        raise refusal(f"it has {len(groups)} KV cache groups, and a snapshot holds one")
    kind = type(groups[0].kv_cache_spec).__name__
    if kind != "FullAttentionSpec":  # MLA's and others are subclasses.
        raise refusal(f"its pages are of {kind}, and only plain full attention is supported")
    return groups[0]


def _scheme(release: str, algo: str) -> Scheme:
    """With a seed where one gives the engine's root: unlike a root, it outlives an upgrade."""
    hashing = import_module("vllm.v1.core.kv_cache_utils")
    unseeded = f"vllm@{release}:algo={algo}"
    rooted = get_scheme(f"{unseeded},root={hashing.NONE_HASH.hex()}")
    probe = Request(token_array([0]))
    for spec in (unseeded, f"{unseeded},seed={hashing.get_none_hash_seed()}"):
        with suppress(InputError):  # A seed that was drawn at random is not a PYTHONHASHSEED.
            scheme = get_scheme(spec)
            if scheme.keys(probe, 1) == rooted.keys(probe, 1):
                return scheme
    return rooted
