"""Dynamo's router hash, and its row in the catalog."""

from __future__ import annotations

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvaudit.core.request import Request
from kvaudit.engines.row import Engine
from kvaudit.schemes.chains import split, text_tokens, uint32_blocks
from kvaudit.schemes.table import BuiltIn, Generation, adapter_field, string_field, utf8

_SEED = 1337


class RouterScheme(BuiltIn):
    """The sequence hash: a chain over one seeded XXH3 hash for each block."""

    fields = "lora_name,salt"
    key_size = 8
    untested = ("Dynamo's hashes of blocks with media, and its longer blocks under EAGLE.",)

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        adapter_field(request.scope, "lora_name")  # refuses an adapter that has no name
        seed = _SEED
        for field_seed, name in enumerate(("lora_name", "salt")):
            if value := string_field(request.scope, name, "Dynamo"):
                seed += xxh3_64_intdigest(utf8(value), field_seed)
        key, keys = parent, []
        blocks = uint32_blocks(text_tokens(request, "Dynamo"), block_size, "Dynamo")
        for run in split(blocks.tobytes(), 4 * block_size):
            local = xxh3_64_digest(run, seed % 2**64)
            # Digests are big-endian, and Dynamo chains them as little-endian numbers.
            key = local if key is None else xxh3_64_digest(key[::-1] + local[::-1], _SEED)
            keys.append(key)
        return keys


ENGINE = Engine(
    name="dynamo",
    title="NVIDIA Dynamo",
    newest_release="1.6.1",
    generations=(
        Generation(
            "dynamo",
            RouterScheme,
            "The router's 64-bit XXH3 chain, seeded with the adapter's name and the salt. It "
            "chooses a worker and names no page, so it is for `hash` and `check` alone.",
            "1.6.1",
            since="1.6.1",
            kind="router",
        ),
    ),
    unconfirmed=(
        "Only release 1.6.1 was examined.",
        "The chain was confirmed for requests without an adapter or a salt. For the others, only "
        "each block's own hash was.",
        "Blocks from the first media input on get no key, and EAGLE is not covered.",
    ),
)
