"""The demo's steps, and what they print. Every figure comes from the run."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvaudit.api import migrate, scan
from kvaudit.core.scope import SECRET_FIELDS, Scope
from kvaudit.report.text import render

if TYPE_CHECKING:
    from kvaudit.demo.scenario import Reply

OLD_SCHEME, NEW_SCHEME = "untagged", "trtllm-v2-scope"
SHIPPED_SNAPSHOT = Path(__file__).with_name("snapshot")


class Story:
    def __init__(self, folder: Path, console: Console) -> None:
        self._console = console
        self._snapshot = folder / "snapshot"
        self._migrated = folder / "migrated"
        self._log = folder / "requests.jsonl"
        self._steps = count(1)

    def tell(self) -> None:
        self._console.print(
            f"[bold]{OLD_SCHEME}[/] is a made-up key scheme: it hashes a request's adapter and "
            "salt without marking which is which. TensorRT-LLM's ReuseScope marks them, and so "
            "avoids the faults below."
        )
        has_torch = find_spec("torch") is not None
        if has_torch:
            self._serve()
        else:
            shutil.copytree(SHIPPED_SNAPSHOT, self._snapshot)
            self._snapshot.chmod(0o700)
        self._scan()
        self._migrate()
        if has_torch:
            self._restore()
        else:
            self._console.print(
                "\nThe demo used a ready-made snapshot, because torch is not installed. With the "
                "runtime extra it runs a small model, and shows the wrong answers before the "
                "migration and the right ones after it. In a clone of kvaudit, run:\n"
                '  pip install ".[runtime]"',
                markup=False,
            )

    def _serve(self) -> None:
        from kvaudit.demo.scenario import Server

        self._step(f"Serve tenants that share a system prompt, under {OLD_SCHEME}")
        server = Server(OLD_SCHEME)
        replies = server.serve_traffic()
        self._table(replies, {"cached tokens": replies})
        server.save(self._snapshot, self._log)
        self._console.print(
            f"{_count_wrong(replies)} of {len(replies)} answers differ from a run with no cache. "
            f"Saved a snapshot of {server.cache.usage.cached} pages."
        )

    def _scan(self) -> None:
        self._step("Scan the snapshot", "scan", self._snapshot)
        render(scan(self._snapshot, to_scheme=NEW_SCHEME), self._console)

    def _migrate(self) -> None:
        arguments = self._snapshot, "--to", NEW_SCHEME, "--out", self._migrated
        self._step("Migrate it to ReuseScope", "migrate", *arguments)
        actions = migrate(self._snapshot, to_scheme=NEW_SCHEME, out=self._migrated).actions
        after = scan(self._migrated, to_scheme=NEW_SCHEME)
        self._console.print(
            f"Rekeyed {actions['rekey']} entries and invalidated {actions['invalidate']}. "
            f"The result has {after.entries['total']} pages, and its scan says: "
            f"[bold]{after.verdict}[/]."
        )

    def _restore(self) -> None:
        from kvaudit.demo.scenario import Server

        self._step(f"Restore it and serve the same requests, under {NEW_SCHEME}")
        server = Server(NEW_SCHEME)
        server.cache.restore(self._migrated)
        warm, cold = server.serve_traffic(), Server(NEW_SCHEME).serve_traffic()
        self._table(warm, {"cached tokens": warm, "from an empty cache": cold})
        self._console.print(
            f"{len(warm) - _count_wrong(warm)} of {len(warm)} answers are right. "
            f"The migrated cache served {_count_cached(warm)} prompt tokens, "
            f"and an empty one serves {_count_cached(cold)}."
        )

    def _step(self, title: str, *command: object) -> None:
        self._console.print(f"\n[bold]{next(self._steps)}. {title}")
        if command:
            line = f"$ kvaudit {shlex.join(map(str, command))}"
            self._console.print(line, style="dim", markup=False, soft_wrap=True)

    def _table(self, replies: Sequence[Reply], runs: Mapping[str, Sequence[Reply]]) -> None:
        table = Table("tenant", "request fields", box=box.SIMPLE_HEAD, show_edge=False)
        for heading in runs:
            table.add_column(heading, justify="right")
        table.add_column("answer")
        for reply, *in_each_run in zip(replies, *runs.values(), strict=True):
            served = reply.completion
            cached = (f"{r.completion.cached_tokens} of {len(served.prompt)}" for r in in_each_run)
            table.add_row(reply.tenant, _spelling(served.scope), *cached, _answer(reply))
        self._console.print(table)


def _spelling(scope: Scope) -> str:
    fields = (f"{name}={'***' if name in SECRET_FIELDS else value}" for name, value in scope.fields)
    return ", ".join(fields) or "none"


def _answer(reply: Reply) -> Text:
    if not reply.wrong_tokens:
        return Text("right", "green")
    return Text(f"WRONG in {reply.wrong_tokens} of {len(reply.completion.output)} tokens", "red")


def _count_wrong(replies: Sequence[Reply]) -> int:
    return sum(reply.wrong_tokens > 0 for reply in replies)


def _count_cached(replies: Sequence[Reply]) -> int:
    return sum(reply.completion.cached_tokens for reply in replies)
