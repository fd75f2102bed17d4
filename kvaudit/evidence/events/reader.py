"""From a file to its event stream, whichever engine wrote it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from types import MappingProxyType

from kvaudit.core.errors import InputError
from kvaudit.core.records import EventStream
from kvaudit.engines.sglang.events import SglangReader
from kvaudit.engines.trtllm.events import TrtllmReader, TrtllmZmqReader, is_event
from kvaudit.engines.vllm.events import VllmReader
from kvaudit.evidence.events.framing import Container, Remarks
from kvaudit.evidence.events.history import Ledger
from kvaudit.evidence.events.published import Reader
from kvaudit.evidence.events.senders import Survey
from kvaudit.evidence.events.wire import batches
from kvaudit.files.text import TextInput

_READERS: dict[str, type[Reader]] = {
    "vllm": VllmReader,
    "sglang": SglangReader,
    "trtllm": TrtllmZmqReader,
}
_OBJECTS_TO_TRY = 3
_BROKEN_EVENT = re.compile(rb'\{\s*"event_id"[^,]*,\s*"data"\s*:\s*\{')


def is_event_file(path: str | Path | TextInput) -> bool:
    """By content. A pipe can be read only once, so pass one as a `TextInput`, here and later."""
    if not isinstance(path, TextInput) and os.path.isdir(path):
        return False
    container = _open(path)
    if container.is_recording or container.encoding != "json":
        return container.encoding is not None
    first = list(islice(container.messages(Remarks(container.label)), _OBJECTS_TO_TRY))
    if not first:  # Only empty answers, or a cut in the first event.
        return b"{" not in container.head or b'"event_id"' in container.head
    payloads = (message.payload for message in first)
    return any(is_event(each) or _BROKEN_EVENT.match(each) for each in payloads)


def read_events(
    path: str | Path | TextInput,
    *,
    engine: str | None = None,
    adapter_paths: Mapping[str, str] = MappingProxyType({}),
) -> EventStream:
    """`engine` decides between engines whose spelling fits; the one read comes first in `senders`.

    Where a key also covers L tokens past its block (bigrams, lookahead), a record holds the tokens
    that its key adds to its parent's: a first block's record is L tokens longer than the rest.
    """
    container = _open(path)
    remarks = Remarks(container.label)
    if container.encoding is None:
        raise InputError(
            f"{container.label}: not an event file: expected msgpack batches, TensorRT-LLM's "
            "JSON, or a recording"
        )
    if container.encoding == "json":
        trtllm = TrtllmReader(Ledger(remarks))
        stream = trtllm.read(container.messages(remarks))
        _require_events(trtllm.events, remarks)
        return stream

    survey = Survey(batches(container, remarks))
    _require_events(survey.events, remarks)
    fitting = survey.senders({name: reader.dialect for name, reader in _READERS.items()})
    if not fitting:
        raise InputError(
            f"{container.label}: no one engine can have sent all of these events. Put each "
            "engine's in a file of its own"
        )
    likeliest = _likeliest(survey)
    order = sorted(fitting, key=lambda name: (name != engine, name != likeliest))
    reader = _READERS[order[0]](Ledger(remarks), survey, adapter_paths)
    # A recording may still be growing, so read no further than was surveyed.
    again = islice(batches(container, Remarks(container.label)), survey.batches)
    return reader.read(again, {name: fitting[name] for name in order})


def _open(path: str | Path | TextInput) -> Container:
    return Container(path if isinstance(path, TextInput) else TextInput(path))


def _require_events(count: int, remarks: Remarks) -> None:
    if not count:
        why = "".join(f" {gap}" for gap in remarks.gaps)
        raise InputError(f"{remarks.file}: holds no KV event of a known form.{why}")


def _likeliest(survey: Survey) -> str:
    """vLLM's hashes are unsigned from 0.10.2. Only SGLang's maps leave out an unset `lora_name`."""
    if survey.traits >= {"negative", "map with lora_name"}:
        return "trtllm"
    return "sglang" if survey.traits & {"negative", "map without lora_name"} else "vllm"
