"""Key functions for `check`: each is `chain` with one thing changed.

`@broken(rule, field, fields)` says what has to be found, and `@sound(fields)` that nothing may be.
"""

import functools
import hashlib
import json
import operator
import os
import struct
import unicodedata
import zlib

BROKEN, SOUND = {}, {}
FIELDS = "lora_name,salt"


def broken(rule, field, fields=FIELDS):
    def register(function):
        BROKEN[function.__name__] = function, rule, field, fields
        return function

    return register


def sound(fields=FIELDS):
    def register(function):
        SOUND[function.__name__] = function, fields
        return function

    return register


def sha(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=bytes.hex).encode()).digest()


def scope(request, *left_out):
    return {k: v for k, v in request.items() if k not in ("tokens", "mm", *left_out)}


def blocks(request, size):
    tokens = request["tokens"]
    return [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]


def chain(request, size, root=None, block=list, link=sha, media=list):
    key, keys = sha(scope(request) if root is None else root), []
    for number, tokens in enumerate(blocks(request, size)):
        items = [[m["id"], m["offset"]] for m in request.get("mm", ())]
        items = [item for item in items if item[1] // size == number]
        key = link(key, [block(tokens), media(items)])
        keys.append(key)
    return keys


def with_salt(request, size, change):
    fields = scope(request)
    if "salt" in fields:
        fields["salt"] = change(fields["salt"])
    return chain(request, size, fields)


def xor(first, second):
    return bytes(map(operator.xor, first, second))


@sound("lora_id:int,salt,extra_key,tags,mm,model")
def tagged_json(request, size):
    return chain(request, size)


@sound("lora_name,lora_path,lora_id:int,salt")
def without_load_order(request, size):
    return chain(request, size, scope(request, "lora_id"))


@sound("lora_id:int,salt:int")
def fixed_width(request, size):
    mask = ("lora_id" in request) + 2 * ("salt" in request)
    root = struct.pack("<BIQ", mask, request.get("lora_id", 0), request.get("salt", 0))
    return chain(request, size, root, lambda tokens: struct.pack(f"<{size}i", *tokens))


@sound()
def exactly_128_bits(request, size):
    return [key[:16] for key in chain(request, size)]


@sound()
def as_integers(request, size):
    return [int.from_bytes(key[:16], "big", signed=True) for key in chain(request, size)]


@sound()
def as_names(request, size):
    return [f"kv/{number}/{key.hex()}.bin" for number, key in enumerate(chain(request, size))]


@sound()
def with_a_short_block(request, size):
    keys, rest = chain(request, size), request["tokens"][len(request["tokens"]) // size * size :]
    return keys + ([sha(keys, scope(request), rest)] if rest else [])


@sound()
def holding_back_the_last_token(request, size):
    return chain(request | {"tokens": request["tokens"][:-1]}, size)


@sound()
def refusing_odd_values(request, size):
    salt = request.get("salt", "x")
    if len(salt) > 64 or "@" in salt or max(request["tokens"]) > 200_000 or size != 16:
        raise ValueError("not allowed")
    return chain(request, size)


@sound()
def with_no_hash_at_all(request, size):
    prefixes = (request["tokens"][: size * (n + 1)] for n in range(len(blocks(request, size))))
    return [json.dumps([scope(request), prefix], sort_keys=True) for prefix in prefixes]


@sound()
def chatty(request, size):
    print("hashing")
    keys = chain(request, size)
    request.clear()
    return iter(keys)


@sound("mm")
def media_in_place_of_their_tokens(request, size):
    tokens = list(request["tokens"])
    for item in request.get("mm", ()):
        tokens[item["offset"]] = item["id"]
    return chain({"tokens": tokens}, size)


@sound("mm")
def lengths_in_one_byte(request, size):
    def media(items):
        return [[struct.pack("B", len(id)), id, offset] for id, offset in items]

    return chain(request, size, struct.pack("B", size), media=media)


@broken("namespace-collision", "salt")
def no_salt(request, size):
    return chain(request, size, scope(request, "salt"))


@broken("namespace-collision", "dtype", "model,dtype")
def no_dtype(request, size):
    return chain(request, size, scope(request, "dtype"))


@broken("namespace-collision", "lora_path", "lora_name,lora_path,lora_id:int")
def no_path(request, size):
    return chain(request, size, scope(request, "lora_path", "lora_id"))


@broken("namespace-collision", "salt")
def no_salt_under_an_adapter(request, size):
    return chain(request, size, scope(request, "salt" if "lora_name" in request else ""))


@broken("namespace-collision", "salt", "salt,mm")
def no_salt_with_media(request, size):
    return chain(request, size, {} if "mm" in request else None)


@broken("namespace-collision", "salt")
def salt_in_the_first_key_alone(request, size):
    return chain(request, size)[:1] + chain(request, size, scope(request, "salt"))[1:]


@broken("namespace-collision", "salt")
def salt_lost_in_long_prompts(request, size):
    return chain(request, size)[:128] + chain(request, size, scope(request, "salt"))[128:]


@broken("namespace-collision", "salt")
def untagged_values(request, size):
    return chain(request, size, [request[n] for n in ("lora_name", "salt") if n in request])


@broken("namespace-collision", "salt")
def a_tag_on_one_field(request, size):
    parts = [f"lora:{request['lora_name']}"] if "lora_name" in request else []
    return chain(request, size, parts + ([request["salt"]] if "salt" in request else []))


@broken("namespace-collision", "salt")
def joined(request, size):
    return chain(request, size, request.get("lora_name", "") + "|" + request.get("salt", ""))


@broken("namespace-collision", "salt")
def joined_with_an_odd_separator(request, size):
    return chain(request, size, f"{request.get('lora_name', '')}<+>{request.get('salt', '')}")


@broken("namespace-collision", "lora_name")
def tagged_and_unescaped(request, size):
    return chain(request, size, "^".join(f"{k}~{v}" for k, v in sorted(scope(request).items())))


@broken("namespace-collision", "salt", "lora_id:int,salt:int")
def digits_run_together(request, size):
    digits = f"{request.get('lora_id', '')}{request.get('salt', '')}"
    return chain(request, size, [sorted(scope(request)), digits])


@broken("namespace-collision", "salt", "lora_id:int,salt:int")
def ids_in_a_polynomial(request, size):
    mixed = request.get("lora_id", 0) * 7919 + request.get("salt", 0)
    return chain(request, size, [sorted(scope(request)), mixed])


@broken("namespace-collision", "salt", "lora_id:int,salt:int")
def ids_packed_into_one(request, size):
    packed = request.get("lora_id", 0) << 20 | request.get("salt", 0)
    return chain(request, size, [sorted(scope(request)), packed])


@broken("namespace-collision", "salt", "salt:int")
def salt_added_to_a_token(request, size):
    first, *rest = request["tokens"]
    return chain({"tokens": [first + request.get("salt", -1), *rest]}, size, "salt" in request)


@broken("namespace-collision", "lora_id", "lora_id:int,salt")
def zero_is_absent(request, size):
    return chain(request, size, {k: v for k, v in scope(request).items() if v})


@broken("namespace-collision", "salt")
def none_as_text(request, size):
    return chain(request, size, [request.get("lora_name"), str(request.get("salt"))])


@broken("namespace-collision", "salt")
def a_default_salt(request, size):
    return chain(request, size, {"salt": "shared-tenant"} | scope(request))


@broken("namespace-collision", "salt")
def salt_as_the_first_parent(request, size):
    key = request.get("salt", "")
    name = request.get("lora_name")
    return [key := sha(key, name, tokens).hex() for tokens in blocks(request, size)]


for name, change in {
    "lower_case": str.lower,
    "stripped": str.strip,
    "first_256": lambda salt: salt[:256],
    "last_32": lambda salt: salt[-32:],
    "ascii_only": lambda salt: salt.encode("ascii", "replace"),
    "normalised": lambda salt: unicodedata.normalize("NFC", salt),
    "base_name": os.path.basename,
    "crc": lambda salt: zlib.crc32(salt.encode()),
    "short_md5": lambda salt: hashlib.md5(salt.encode()).hexdigest()[:8],
    "sixteen_bits": lambda salt: sha(salt)[:2],
}.items():
    hasher = functools.partial(with_salt, change=change)
    BROKEN[name] = hasher, "namespace-collision", "salt", FIELDS

for name, change in {"low_32_bits": lambda salt: salt % 2**32, "as_float": float}.items():
    hasher = functools.partial(with_salt, change=change)
    BROKEN[name] = hasher, "namespace-collision", "salt", "salt:int"


@broken("namespace-collision", "tags", "tags")
def tag_values_alone(request, size):
    return chain(request, size, sorted(request.get("tags", {}).values()))


@broken("namespace-collision", "tags", "tags")
def tags_unescaped(request, size):
    return chain(request, size, "@".join(map("%".join, sorted(request.get("tags", {}).items()))))


@broken("namespace-collision", "tags", "salt,tags")
def tags_merged_with_fields(request, size):
    return chain(request, size, request.get("tags", {}) | scope(request, "tags"))


@broken("order-blind", "salt")
def values_sorted(request, size):
    return chain(request, size, [sorted(scope(request)), sorted(scope(request).values())])


@broken("order-blind", "tags", "tags")
def tag_names_and_values_apart(request, size):
    tags = request.get("tags", {})
    return chain(request, size, [sorted(tags), sorted(tags.values())])


@broken("order-blind", "tokens")
def tokens_sorted(request, size):
    return chain(request, size, block=sorted)


@broken("order-blind", "tokens")
def blocks_xored(request, size):
    return chain(request, size, link=lambda parent, block: xor(parent, sha(block)))


@broken("order-blind", "mm", "mm")
def media_sorted(request, size):
    return chain(request, size, media=lambda items: [*map(sorted, zip(*items, strict=True))])


@broken("content-blind", "tokens")
def unchained(request, size):
    return chain(request, size, link=lambda parent, block: sha(scope(request), block))


@broken("content-blind", "tokens")
def a_window_of_blocks(request, size):
    every = blocks(request, size)
    return [sha(scope(request), every[max(n - 7, 0) : n + 1]) for n in range(len(every))]


@broken("content-blind", "tokens")
def a_parent_of_16_bits(request, size):
    return chain(request, size, link=lambda parent, block: sha(scope(request), parent[:2], block))


for name, block in {
    "without_the_last_token": lambda tokens: tokens[:-1],
    "first_64_tokens": lambda tokens: tokens[:64],
    "tokens_of_16_bits": lambda tokens: [token & 0xFFFF for token in tokens],
    "tokens_of_32_bits": lambda tokens: [token % 2**32 for token in tokens],
    "tokens_as_padded_hex": lambda tokens: "".join(f"{token:04x}" for token in tokens),
    "token_0_as_1": lambda tokens: [token or 1 for token in tokens],
    "tokens_as_digits": lambda tokens: "".join(map(str, tokens)),
}.items():
    BROKEN[name] = functools.partial(chain, block=block), "content-blind", "tokens", FIELDS

for name, media in {
    "no_media": lambda items: [],
    "first_medium": lambda items: items[:1],
    "short_media_ids": lambda items: [[id[:16], offset] for id, offset in items],
    "first_four_media": lambda items: items[:4],
    "media_ids_in_lower_case": lambda items: [[id.lower(), offset] for id, offset in items],
    "no_media_offsets": lambda items: [id for id, _ in items],
}.items():
    BROKEN[name] = functools.partial(chain, media=media), "content-blind", "mm", "salt,mm"


@broken("order-sensitive", "salt")
def fields_as_spelled(request, size):
    return chain(request, size, list(scope(request).items()))


@broken("order-sensitive", "tags", "salt,tags")
def tags_as_spelled(request, size):
    return chain(request, size, [request.get("salt"), list(request.get("tags", {}).items())])


@broken("order-sensitive", "lora_id", "lora_name,lora_path,lora_id:int")
def load_order_id(request, size):
    return chain(request, size)


SLOTS = {}


@broken("unstable-key", "lora_name")
def adapters_numbered_on_arrival(request, size):
    slot = SLOTS.setdefault(request["lora_name"], len(SLOTS)) if "lora_name" in request else None
    return chain(request, size, [slot, request.get("salt")])


ROOT = os.urandom(16)


@broken("unstable-key", "tokens")
def a_random_root(request, size):
    return chain(request, size, [ROOT, scope(request)])


@broken("unstable-key", "tokens")
def random_every_time(request, size):
    return chain(request, size, os.urandom(16))


@broken("unstable-key", "salt")
def python_hash_of_the_salt(request, size):
    return with_salt(request, size, lambda salt: [salt, hash(salt)])


@broken("unstable-key", "tags", "tags")
def tags_in_a_set(request, size):
    return chain(request, size, list(set(request.get("tags", {}).items())))


@broken("unstable-key", "tokens")
def the_prompt_length(request, size):
    return chain(request, size, [len(request["tokens"]), scope(request)])


@broken("unstable-key", "mm", "mm")
def all_media_in_the_root(request, size):
    return chain(request, size, request.get("mm", []))


for name, shorten in {
    "keys_of_64_bits": lambda key: int.from_bytes(key[:8], "big"),
    "keys_of_120_bits": lambda key: key[:15].hex(),
    "padded_keys": lambda key: "0" * 40 + key[:12].hex(),
}.items():

    def hasher(request, size, shorten=shorten):
        return list(map(shorten, chain(request, size)))

    BROKEN[name] = hasher, "weak-key", "tokens", FIELDS


@broken("weak-key", "tokens")
def a_repeated_short_key(request, size):
    return [key[:8] * 4 for key in chain(request, size)]


@broken("weak-key", "tokens")
def short_keys_when_salted(request, size):
    return [key[:8] if "salt" in request else key for key in chain(request, size)]


@broken("weak-key", "tokens")
def a_checksum_inside(request, size):
    return chain(request, size, block=lambda ts: zlib.crc32(struct.pack(f"<{size}i", *ts)))


@broken("weak-key", "tokens")
def a_modular_polynomial_inside(request, size):
    def block(tokens):
        return functools.reduce(lambda h, t: h * 31 + t, tokens) % (10**9 + 7)

    return chain(request, size, block=block)


@broken("weak-key", "tokens")
def a_polynomial_inside(request, size):
    return chain(request, size, block=lambda ts: functools.reduce(lambda h, t: h * 4099 + t, ts))


@broken("weak-key", "tokens")
def a_wide_polynomial(request, size):
    base, key = int.from_bytes(sha("base"), "big"), int.from_bytes(sha(scope(request)), "big")

    def step(key, token):
        return (key * base + token) % (2**255 - 19)

    return [key := functools.reduce(step, tokens, key) for tokens in blocks(request, size)]


@broken("weak-key", "tokens")
def tabulated(request, size):
    def link(parent, block):
        return functools.reduce(xor, map(sha, enumerate(block[0])), sha(parent))

    return chain(request, size, link=link)
