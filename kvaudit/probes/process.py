"""A key function in another process, which may crash or hang without taking us with it."""

from __future__ import annotations

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from kvaudit.core.errors import InputError

WORKER = Path(__file__).with_name("worker.py")
DEFAULT_TIMEOUT = 30.0

_CHUNK = 1 << 16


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


class Process:
    def __init__(self, program: Program) -> None:
        self._program = program
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **program.environment}
        environment.pop("PYTHONHASHSEED", None)
        if program.seed is not None:
            environment["PYTHONHASHSEED"] = program.seed
        self._chatter = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._child = subprocess.Popen(
                [program.python, WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._chatter,
                bufsize=0,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            self._chatter.close()
            raise InputError(f"--python {program.python}: {error.strerror}") from None
        job = {
            "file": str(program.file),
            "function": program.function,
            "options": program.options and dict(program.options),
            "search_path": list(program.search_path),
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
            raise InputError(f"--python {self._program.python}: is not a Python") from None

    def close(self) -> None:
        if self._child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        with self._child, self._chatter:
            pass

    def _died(self) -> InputError:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        self._chatter.seek(max(self._chatter.seek(0, os.SEEK_END) - 300, 0))
        last_words = self._chatter.read().decode(errors="replace").strip().rpartition("\n")[2]
        code = self._child.returncode or 0
        fate = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return InputError(f"{self._program.label} {fate}" + (last_words and f": {last_words}"))
