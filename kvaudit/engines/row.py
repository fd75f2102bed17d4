"""The row in which an engine lists its parts. Each `engines/NAME/engine.py` exports one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvaudit.evidence.events.reader import ReaderType
from kvaudit.evidence.requests.engine_logs import LogReader
from kvaudit.evidence.requests.text.protocol import Rules
from kvaudit.schemes.table import SchemeTable
from kvaudit.stores.layout import Layout


class Installed(NamedTuple):
    """The program for `check --installed`. `engines/installed.py` says how to write one."""

    module: str
    options: tuple[str, ...] = ("algo",)
    """Those that its `setup` takes. Every engine also has `seed`."""
    environment: Mapping[str, str] = {}
    """Variables that turn off the engine's usage reports."""


class InFront(NamedTuple):
    """The engine that computes a store's pages, and has a prefix cache of its own."""

    engine: str
    options: str
    """Options that all its generations take. They must not decide which requests collide."""
    example: str
    """A release to show in messages."""


class Server(NamedTuple):
    """What `check --server` must know of a server whose models have this engine as `owned_by`."""

    count_flag: str
    """The flag that makes it report cached tokens."""
    adapter_prefix: str = ""
    """What a request's `model` must have before an adapter's name. `{base}` is the base model."""


class LostSalts(NamedTuple):
    """For a store whose names show no salt at all: see `Layout.never_spelled`."""

    option: str
    """The scheme option with which an operator says whether salts reach the store."""
    advice: str
    """Sentences to end the `field-dropped` finding with."""


@dataclass(frozen=True, kw_only=True)
class Engine(SchemeTable):
    """An engine's table of generations, and its other parts. Each of those is optional."""

    layouts: tuple[Layout, ...] = ()
    """The ways in which it names stored pages."""
    remote_layouts: tuple[Layout, ...] = ()
    """Those in which it names objects in a server, such as Redis or S3."""
    evidence_advice: str = (
        "Start the engine on an empty store, and log each request's tokens, salt and adapter at "
        "your gateway, as JSON Lines in a folder DIR. Then pass --requests DIR."
    )
    """The next step for a store that was scanned without evidence. It must lead to a folder DIR."""
    event_readers: tuple[ReaderType, ...] = ()
    log_reader: type[LogReader] | None = None
    """Reads its own request log."""
    installed: Installed | None = None
    server: Server | None = None
    in_front: InFront | None = None
    lost_salts: LostSalts | None = None
    salt_ids: tuple[Callable[[bytes], int], ...] = ()
    """The ways in which it turns a salt into the integer that a log may show instead."""
    chat_rules: Callable[..., tuple[Rules, ...]] | None = None
    """The ways in which its releases render a request body, from the oldest scheme given."""
    tried_last: bool = False
    """Whether another engine is likelier when names or events fit both."""
