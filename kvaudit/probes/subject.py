"""The key function under test, in this process or in one that may crash or hang."""

from __future__ import annotations

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location
from kvaudit.probes.fields import Fields, Record
from kvaudit.probes.worker import answer, answer_digest

WORKER = Path(__file__).with_name("worker.py")
DEFAULT_TIMEOUT = 30.0

_CHUNK = 1 << 16

Question = tuple[Record, int]
"""A request and a block size."""
Exchange = Callable[[Sequence[Question]], list[dict[str, Any]]]

FEWEST_RESTARTS, MOST_RESTARTS = 2, 12
"""A set of two names comes out in the same order in half of all processes, so more is better."""
RESTART_SECONDS = 4
ORDINARY_LIMIT = 2**31
NOT_RESTARTED = (
    "Keys in a fresh process. That needs a function defined at the top level of a module."
)


@dataclass(frozen=True)
class Program:
    """Where a key function is, and how to start it."""

    label: str
    file: Path
    function: str
    python: str = sys.executable
    seed: str | None = None
    """PYTHONHASHSEED. Without one the variable is unset, as it is in production."""
    timeout: float = DEFAULT_TIMEOUT
    """Seconds to wait for any one answer."""
    options: Mapping[str, str] | None = None
    """For the file's `setup` function."""
    search_path: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    is_digest: bool = False
    """Whether the function gives a media input its id, and not a request its keys."""


class Process:
    """A key function in a child process, which runs `worker.py`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **program.environment}
        environment.pop("PYTHONHASHSEED", None)
        if program.seed is not None:
            environment["PYTHONHASHSEED"] = program.seed
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._child = subprocess.Popen(
                [program.python, WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                bufsize=0,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise InputError(f"--python {program.python}: {error.strerror}") from None
        job = {
            "file": str(program.file),
            "function": program.function,
            "options": program.options and dict(program.options),
            "search_path": list(program.search_path),
            "is_digest": program.is_digest,
        }
        try:
            (loaded,) = self.exchange([job])
            if "crashed" in loaded:
                raise InputError(f"{program.label} could not be loaded: {loaded['crashed']}")
        except BaseException:
            self.close()
            raise
        self.facts: dict[str, Any] = loaded["facts"]
        """What `setup` returned."""
        self.line: int = loaded["line"]

    def exchange(self, messages: Sequence[object]) -> list[dict[str, Any]]:
        """Writes and reads at once, since either pipe can fill."""
        assert self._child.stdin
        assert self._child.stdout
        sending, receiving = self._child.stdin.fileno(), self._child.stdout.fileno()
        unsent = memoryview("".join(json.dumps(message) + "\n" for message in messages).encode())
        received, awaited = bytearray(), len(messages)
        os.set_blocking(sending, False)
        with selectors.DefaultSelector() as pipes:
            pipes.register(sending, selectors.EVENT_WRITE)
            pipes.register(receiving, selectors.EVENT_READ)
            deadline = monotonic() + self._program.timeout
            while awaited > 0:
                ready = {key.fd for key, _ in pipes.select(deadline - monotonic())}
                if not ready:
                    raise InputError(
                        f"{self._program.label} gave no answer within "
                        f"{self._program.timeout:g} s. If it is only slow, raise --timeout"
                    )
                if sending in ready:
                    try:
                        unsent = unsent[os.write(sending, unsent[:_CHUNK]) :]
                    except BrokenPipeError:
                        unsent = unsent[:0]
                    if not unsent:
                        pipes.unregister(sending)
                if receiving in ready:
                    data = os.read(receiving, _CHUNK)
                    if not data:
                        raise self._died()
                    received += data
                    awaited -= data.count(b"\n")
                    deadline = monotonic() + self._program.timeout
        try:
            return [json.loads(line) for line in received.splitlines()]
        except ValueError:
            raise InputError(
                f"--python {self._program.python}: is not a Python interpreter"
            ) from None

    def close(self) -> None:
        if self._child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        with self._child, self._stderr:
            pass

    def _died(self) -> InputError:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        self._stderr.seek(max(self._stderr.seek(0, os.SEEK_END) - 300, 0))
        last_line = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        code = self._child.returncode or 0
        fate = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return InputError(f"{self._program.label} {fate}" + (last_line and f": {last_line}"))


class Answer(NamedTuple):
    keys: Sequence[str]
    refusal: str | None = None


@dataclass
class Subject:
    """The key function that `check` probes."""

    name: str
    fields: Fields
    exchange: Exchange
    program: Program | None = None
    """How to start it in a fresh process, if that is possible."""
    reach: int = 0
    """Tokens that must follow a block before it gets a key."""
    source: Location | None = None
    literals: Sequence[str | int] = ()
    """Constants of its source code, to try as separators, tags and multipliers."""
    most_restarts: int = MOST_RESTARTS
    untested: Sequence[str] = ()
    """What the engine does to its keys that this function leaves out."""
    routes_only: bool = False
    """Whether its keys only choose a worker, and name no page."""
    stored_name: Callable[[Record, int], str | None] | None = None
    """The name under which the engine would store a request's first block, if that is known."""
    asked: int = field(default=0, init=False)

    def ask(
        self,
        questions: Sequence[Question],
        exchange: Exchange | None = None,
        *,
        may_crash: bool = False,
    ) -> list[Answer]:
        """Raises InputError if the subject crashes on a question, unless `may_crash` is set."""
        self.asked += len(questions)
        replies = (exchange or self.exchange)(questions) if questions else []
        answered = zip(questions, replies, strict=True)
        return [self._read(request, reply, may_crash) for (request, _), reply in answered]

    def plain_keys(self, request: Record, size: int) -> Sequence[str]:
        """The keys of a request that has only tokens. Raises InputError if it gets too few."""
        (answer,) = self.ask([(request, size)])
        if answer.refusal:
            raise InputError(f"{self.name} refuses a plain request: {answer.refusal}")
        if wrong_count := self.wrong_count(request, answer, size):
            raise InputError(f"{self.name} {wrong_count}. It must return one key for each block")
        return answer.keys

    def wrong_count(self, request: Record, answer: Answer, size: int) -> str | None:
        """A last block may have no key yet, and a short one may have a key."""
        length, count = len(request["tokens"]), len(answer.keys)
        if (length - self.reach) // size - 1 <= count <= -(-length // size):
            return None
        return f"returned {count} keys for {length} tokens in blocks of {size}"

    def restarts(self) -> Iterator[Exchange]:
        """Starts the subject in one fresh process after another, until the time is used up."""
        deadline = monotonic() + RESTART_SECONDS
        for count in range(self.most_restarts):
            if self.program is None or (count >= FEWEST_RESTARTS and monotonic() > deadline):
                return
            with closing(Process(self.program)) as process:
                yield process.exchange

    def _read(self, request: Record, reply: dict[str, Any], may_crash: bool) -> Answer:
        if "keys" in reply:
            return Answer(reply["keys"])
        ((failure, cause),) = reply.items()
        if may_crash or failure == "refused" or (failure == "overflowed" and is_extreme(request)):
            return Answer((), cause)
        shown = {name: value for name, value in request.items() if name != "tokens"}
        raise InputError(
            f"{self.name} crashed on {len(request['tokens'])} tokens with "
            f"{json.dumps(shown) if shown else 'no other field':.200}: {cause}"
        )


def is_extreme(value: object) -> bool:
    """Whether some part of the value may be too large for a fixed-width integer or length."""
    if isinstance(value, dict):
        return is_extreme([*value, *value.values()])
    if isinstance(value, list):
        return any(map(is_extreme, value))
    return value >= ORDINARY_LIMIT if isinstance(value, int) else len(str(value)) > 255


def in_this_process(function: Callable[..., object], *, is_digest: bool = False) -> Exchange:
    """Each call gets its own copy of the request, as it would in another process."""
    reply = answer_digest if is_digest else answer
    return lambda questions: [
        reply(function, json.loads(json.dumps(request)), size) for request, size in questions
    ]
