"""Records the KV events of a running engine, from all of its endpoints into one file."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from threading import Event, Lock

from kvaudit.core.errors import InputError, NotEnoughEvidence, OperationFailed
from kvaudit.evidence.recorder.poller import Poller
from kvaudit.evidence.recorder.source import Source, Tally, parse_url, socket_address, transport_of
from kvaudit.evidence.recording import Message, Transport, pack_end, pack_header, pack_message

GRACE_SECONDS = 10.0
"""How long a source may take, once stopped, to write the events that are still in flight."""

_TICK_SECONDS = 0.05
_INTERVAL_SECONDS = 0.5
_LONGEST_INTERVAL = 86400
_LIKELY_CAUSES: dict[Transport, tuple[str, ...]] = {
    "zmq": (
        "the engine was started without --kv-events-config (TensorRT-LLM: kv_events_config), or "
        "has served no new prompt",
        "both the engine and kvaudit listen, or neither does: pass --bind only if the tcp endpoint "
        "of vLLM or SGLang has no *",
        "--topic is not the start of the engine's topic",
    ),
    "http": (
        "the engine's event_buffer_max_size is 0, or it has served no new prompt",
        "another client polls the engine, which hands out each event only once",
    ),
}


class RecordingFile:
    """A new file with mode 0600. Writes are unbuffered, so a kill loses one message at most."""

    def __init__(self, path: Path, transport: Transport) -> None:
        self._path = path
        self._lock = Lock()
        self._messages = 0
        self._failure: OSError | None = None
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise InputError(
                f"{path} exists, and a recording never replaces a file. Name a new one"
            ) from None
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{path}: there is no folder {path.parent}") from None
        except OSError as error:
            raise self._failed(error) from None
        self._append(pack_header(transport))
        if self._failure:
            self.close()

    def write(self, source: int, sequence: int | None, payload: bytes) -> None:
        with self._lock:
            self._append(pack_message(Message(source, sequence, payload)))
            if self._failure:
                raise self._failed(self._failure)
            self._messages += 1

    def close(self, *, orderly: bool = False) -> None:
        """Removes the file if it holds no message. Writes the end mark only if `orderly`."""
        if not self._messages:
            with suppress(OSError):
                os.unlink(self._path)
        elif orderly:
            self._append(pack_end())
        for finish in (os.fsync, os.close):
            try:
                finish(self._descriptor)
            except OSError as error:
                self._failure = self._failure or error
        if self._failure:
            raise self._failed(self._failure)

    def _append(self, data: bytes) -> None:
        """Stops after a failure, because more data would be read as the rest of the cut message."""
        rest = memoryview(data)
        try:
            while rest and not self._failure:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            self._failure = error

    def _failed(self, error: OSError) -> OperationFailed:
        kept = "; what it holds so far can be scanned" if self._messages else ""
        return OperationFailed(f"cannot write {self._path}: {error.strerror}{kept}")


def run_sources(sources: Sequence[Source], file: RecordingFile, done: Callable[[], bool]) -> None:
    """Records until `done` says so or a source fails, and closes the file."""
    stop, orderly = Event(), False
    try:
        with ThreadPoolExecutor(len(sources)) as pool:
            runs = []
            try:
                for number, source in enumerate(sources):
                    runs.append(pool.submit(source.run, partial(file.write, number), stop))
                while not done() and not wait(runs, _TICK_SECONDS, FIRST_COMPLETED).done:
                    pass
            finally:
                stop.set()
                deadline = time.monotonic() + GRACE_SECONDS
                while wait(runs, _TICK_SECONDS).not_done:
                    for source in sources if time.monotonic() > deadline else ():
                        source.interrupt()
        for run in runs:
            run.result()
        orderly = True
    finally:
        file.close(orderly=orderly)


@dataclass(frozen=True)
class RecordResult:
    path: str
    transport: Transport
    tally: Tally
    """How many batches were recorded, replayed and missing, among other counts."""
    warnings: tuple[str, ...]


def record(
    endpoints: str | Sequence[str],
    path: str | os.PathLike[str],
    *,
    bind: bool = False,
    topic: str = "",
    replay: str | Sequence[str] = (),
    interval: float | None = None,
    duration: float | None = None,
    until: Callable[[Tally], bool] = lambda _: False,
) -> RecordResult:
    """Records an engine's events into a new file, which `scan` reads.

    It stops after `duration` seconds, or once `until`, asked many times a second, returns true.
    Raises NotEnoughEvidence, and leaves no file, if no event came.
    """
    output, replay = Path(path), _listed(replay)
    named = _named(_listed(endpoints), "the endpoint", "endpoint")
    if not named:
        raise InputError("give at least one endpoint to record")
    transports = {transport_of(*endpoint) for endpoint in named}
    if len(transports) != 1:
        raise InputError("a recording takes either ZeroMQ endpoints or HTTP ones")
    if duration is not None and not duration > 0:
        raise InputError("--duration must be above 0")
    transport = transports.pop()
    if transport == "http" and (bind or topic or replay):
        raise InputError("--bind, --topic and --replay are for tcp:// and ipc:// endpoints")
    if transport == "zmq" and interval is not None:
        raise InputError("--interval is for http:// and https:// endpoints")

    with (
        _subscribers(named, replay, bind, topic)
        if transport == "zmq"
        else nullcontext(_pollers(named, interval))
    ) as sources:
        deadline = time.monotonic() + (duration or math.inf)
        file = RecordingFile(output, transport)
        run_sources(sources, file, lambda: until(_total(sources)) or time.monotonic() >= deadline)

    tally = _total(sources)
    warnings = [warning for source in sources for warning in source.warnings()]
    if tally.unknown:
        warnings.append(
            f"messages in an unknown format, which were not recorded: {tally.unknown:,}"
        )
    if not tally.batches:
        lines = [f"no events came, so {output} was not written", *warnings, "Likely causes:"]
        lines += (f"  - {cause}" for cause in _LIKELY_CAUSES[transport])
        raise NotEnoughEvidence("\n".join(lines))
    return RecordResult(str(output), transport, tally, tuple(warnings))


def _listed(addresses: str | Sequence[str]) -> Sequence[str]:
    return [addresses] if isinstance(addresses, str) else addresses


def _named(addresses: Sequence[str], alone: str, numbered: str) -> list[tuple[str, str]]:
    """Pairs each address with a label for errors, because the address may hold a password."""
    if len(set(addresses)) < len(addresses):
        raise InputError(f"the same {numbered} is given twice")
    if len(addresses) == 1:
        return [(addresses[0], alone)]
    return [(address, f"{numbered} {n}") for n, address in enumerate(addresses, 1)]


def _pollers(named: list[tuple[str, str]], interval: float | None) -> Sequence[Source]:
    if interval is not None and not 0 < interval <= _LONGEST_INTERVAL:
        raise InputError(f"--interval must be above 0, and {_LONGEST_INTERVAL} at most")
    return [Poller(parse_url(*endpoint), interval or _INTERVAL_SECONDS) for endpoint in named]


@contextmanager
def _subscribers(
    named: list[tuple[str, str]], replay: Sequence[str], bind: bool, topic: str
) -> Iterator[Sequence[Source]]:
    import zmq

    from kvaudit.evidence.recorder.subscriber import Subscriber

    if len(replay) not in (0, len(named)):
        raise InputError("give one --replay for each endpoint, in the same order, or none")
    addresses = [socket_address(*endpoint, bind=bind) for endpoint in named]
    replays = [socket_address(*r, bind=False) for r in _named(replay, "--replay", "--replay")]
    context = zmq.Context()
    try:
        yield [
            Subscriber(context, address, bind=bind, topic=os.fsencode(topic), replay=replayer)
            for address, replayer in zip_longest(addresses, replays)
        ]
    finally:
        context.destroy(linger=0)


def _total(sources: Sequence[Source]) -> Tally:
    return sum((source.tally for source in sources), Tally())
