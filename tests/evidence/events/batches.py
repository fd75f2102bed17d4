"""Builds the msgpack events of each engine, and reads them back."""

from functools import partial

import msgpack

from kvaudit.engines.catalog import event_readers, get_scheme
from kvaudit.evidence.events import reader
from kvaudit.evidence.recording import Message, pack_end, pack_header, pack_message
from tests.captures import FIXTURES, read_lines

ACME = {"lora_name": "acme", "lora_id": 1}
DIGEST = "ab" * 32
RESET = {"type": "AllBlocksCleared"}

is_event_file = partial(reader.is_event_file, readers=event_readers())
read_events = partial(reader.read_events, readers=event_readers())


def sglang(hashes, parent=None, **fields):
    tokens = [token for value in hashes for token in (abs(value), 0)]
    event = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return {"type": "BlockStored", **event, "block_size": 2, "lora_id": None, **fields}


def vllm(hashes, parent=None, first=(), **fields):
    """`first` is what the first block hashes besides the adapter."""
    adapter = [fields["lora_name"]] if "lora_name" in fields else []
    extra = [[*adapter, *(first if i == 0 else ())] or None for i in range(len(hashes))]
    usual = {"medium": "GPU", "lora_name": None, "extra_keys": extra, "group_idx": 0}
    return sglang(hashes, parent, **{**usual, "kv_cache_spec_kind": "full_attention", **fields})


def trtllm(hashes, parent=None, **fields):
    return sglang(hashes, parent, **{"medium": "GPU", "lora_name": None, **fields})


def offloaded(hashes, parent=None, **fields):
    return vllm(hashes, parent, **{"medium": "CPU", "extra_keys": None, **fields})


def array(event, length):
    return list(event.values())[:length]


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **fields}


def pack(event, rank=0):
    return msgpack.packb([1.0, event if isinstance(event, tuple) else [event], rank])


def recording(*messages):
    packed = (pack_message(Message(source, number, pack(e))) for source, number, e in messages)
    return pack_header("zmq") + b"".join(packed) + pack_end()


def numbers(keys):
    return [int.from_bytes(key.tobytes(), "big", signed=True) for key in keys]


def scopes(stream):
    shown = (stream.records.scopes[number] for number in stream.records.scope)
    return [(scope.as_record(), set(scope.unknown)) for scope in shown]


def vectors(engine, wanted):
    cases = read_lines(FIXTURES / "vectors" / f"{engine}.jsonl")
    return [case for case in cases if case["keys"] and wanted(case)]


def assert_keys_come_back(stream, case):
    request = stream.records.request(range(len(case["keys"])))
    keys = get_scheme(case["scheme"]).keys(request, case["block_size"])
    assert [key.hex() for key in keys] == case["keys"]


def read(tmp_path, *batches, **options):
    """Each batch is an event, a tuple of them, or bytes."""
    file = tmp_path / "events"
    file.write_bytes(b"".join(b if isinstance(b, bytes) else pack(b) for b in batches))
    return read_events(file, **options)
