"""The block pool and KV tensors of an in-process `LLM`, and the set-ups that are refused."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from kvaudit.core.errors import InputError
from kvaudit.core.request import Request, token_array
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import get_scheme
from kvaudit.engines.vllm.example_store import layer_numbers
from kvaudit.schemes.spec import Release

RELEASES = ("0.30", "0.31")
"""vLLM has no public way to its pool, so only releases that the tests run are accepted."""

_GROUP_BYTES = 4
_SPLITS = ("tensor", "pipeline", "data", "prefill_context", "decode_context")
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
LAYOUT = "HND"

Arrangement = Callable[[Any], Any]
"""From vLLM's [block, head, token, content], of any strides, to [block, 2, head, token, dim]."""


def refusal(why: str) -> InputError:
    return InputError(f"cannot take a snapshot of this vLLM engine: {why}")


@contextmanager
def known_internals() -> Iterator[None]:
    """A fork or a plugin may give a supported release number to other internals."""
    try:
        yield
    except AttributeError as error:
        raise refusal(
            f"its internals differ from those of the published releases ({error})"
        ) from None


class LiveEngine:
    """Raises InputError unless its scheduler and worker are here, and have one kind of page."""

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
    """The engine's scheme, by seed if one gives its root: a root is not kept in an upgrade."""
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


def _by_token(cache: Any) -> Any:
    """Each token's key is followed by its value."""
    return cache.unflatten(3, (2, -1)).permute(0, 3, 1, 2, 4)


def _by_head(cache: Any) -> Any:
    """All of a head's keys are followed by all of its values."""
    blocks, heads, tokens, _ = cache.shape
    return cache.reshape(blocks, heads, 2, tokens, -1).transpose(1, 2)


_BACKENDS: dict[str, Arrangement] = {
    "FLASH_ATTN": _by_token,
    "FLASHINFER": _by_token,
    "FLEX_ATTENTION": _by_token,
    "TRITON_ATTN": _by_token,
    "CPU_ATTN": _by_head,
}


class Pages:
    """The pool's pages. It gathers only the rows that are asked for, to save memory."""

    def __init__(self, engine: LiveEngine) -> None:
        self._engine, self._torch = engine, import_module("torch")
        self._keys: Mapping[int, bytes] = {}
        spec = engine.group.kv_cache_spec
        if spec.kv_quant_mode:
            raise refusal(
                f"its cache is quantised ({engine.config.cache_config.cache_dtype}), and a "
                "snapshot has no place for the scales"
            )
        modules = engine.config.compilation_config.static_forward_context
        names = _in_layer_order(engine.group.layer_names)
        self._layers = [self._layer(name, modules[name], spec) for name in names]

    def expect(self, keys: Mapping[int, bytes]) -> None:
        """Sets the hash that each row must still have when it is copied."""
        self._keys = keys

    def __len__(self) -> int:
        return len(self._engine.pool.blocks)

    def __getitem__(self, rows: list[int]) -> Any:
        device = self._layers[0][0].device
        if device.type != "cpu":  # The engine's last step may have run on another stream.
            self._torch.accelerator.synchronize(device)
        # [row, kernel block, 2, head, token, dim] -> [row, 2, head, kernel block * token, dim]
        layers = [
            arrange(cache[rows].flatten(0, 1)).unflatten(0, (len(rows), -1)).movedim(1, 3)
            for cache, arrange in self._layers
        ]
        pages = self._torch.stack(layers, 1).flatten(4, 5).cpu()
        self._engine.require_idle()
        if any(self._engine.key_of(row) != self._keys[row] for row in rows):
            raise refusal(
                "its pool changed during the copy. Send it no requests while the snapshot is taken"
            )
        return pages

    def _layer(self, name: str, module: Any, spec: Any) -> tuple[Any, Arrangement]:
        """The layer's cache as [row, kernel block, head, token, content]: kernels split blocks."""
        backend, cache = module.attn_backend.get_name(), module.kv_cache
        if backend not in _BACKENDS:
            raise refusal(
                f"the page layout of attention backend {backend} is not known. Known: "
                f"{', '.join(_BACKENDS)}"
            )
        parts = max(len(cache) // len(self), 1)
        plain = (len(self) * parts, spec.num_kv_heads, spec.block_size / parts, 2 * spec.head_size)
        if tuple(cache.shape) != plain or cache.dtype != spec.dtype:
            raise refusal(
                f"{name} is {cache.dtype} {list(cache.shape)}, which is not {len(self)} pages of "
                f"{spec.num_kv_heads} heads with keys and values of size {spec.head_size}"
            )
        if backend == "CPU_ATTN" and not self._stores_plainly(module, _BACKENDS[backend]):
            raise refusal(
                "this CPU's attention kernel stores its pages in a layout that kvaudit cannot read"
            )
        return cache.unflatten(0, (len(self), parts)), _BACKENDS[backend]

    def _stores_plainly(self, module: Any, arrange: Arrangement) -> bool:
        """The order depends on the instruction set, so have the kernel fill a scratch block."""
        torch, scratch = self._torch, module.kv_cache.new_zeros(1, *module.kv_cache.shape[1:])
        _, heads, tokens, content = scratch.shape
        generator = torch.Generator().manual_seed(0)
        kv = torch.randn(2, tokens, heads, content // 2, generator=generator).to(scratch.dtype)
        module.impl.do_kv_cache_update(module, kv[0], kv[1], scratch, torch.arange(tokens))
        return bool(torch.equal(arrange(scratch)[0], kv.transpose(1, 2)))


def _in_layer_order(names: list[str]) -> list[str]:
    numbered = dict(zip(layer_numbers(names) or (), names, strict=False))
    if sorted(numbered) != list(range(len(names))):
        raise refusal("its attention layers are not numbered from 0, one cache to a layer")
    return [numbered[number] for number in range(len(names))]
