"""Reads vLLM's scheduler and requests for the tap. `admit` and `finish` run in its main loop."""

from __future__ import annotations

import os
import secrets
from array import array
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from importlib import import_module
from logging import Logger
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError
from kvaudit.core.request import Media, Request, Serving, token_array
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.engines.catalog import get_engine, get_scheme, lineage
from kvaudit.evidence.ledger.key import Key
from kvaudit.evidence.ledger.lines import Encoder, Header
from kvaudit.evidence.ledger.writer import Ticket, Writer

FILE_BYTES = 256 << 20

_Adapter = tuple[Any, ...]
"""Its name, path and id. Empty for the base model."""


class SchedulerTap:
    def __init__(self, scheduler: Any, folder: str, logger: Logger) -> None:
        running = running_scheme(scheduler.vllm_config)
        # A random root stays out of the ledger: without it, the keys confirm no guess.
        options = (f"{name}={value}" for name, value in running.options.items() if name != "root")
        listed = get_scheme(f"{running.name}:{','.join(options)}".rstrip(":"))
        line = lineage(listed)
        later = line[line.index(listed) + 1 :]

        path = Path(folder).absolute()
        path.mkdir(0o700, parents=True, exist_ok=True)
        key, size = Key.for_writing(path), scheduler.hash_block_size
        self._with_tokens = os.environ.get("KVAUDIT_TAP_TOKENS") == "1"
        self._encoder = Encoder(key, [running, *later], size)
        labels = tuple(scheme.key_label for scheme in (listed, *later))
        header = Header(labels, size, key.id, 0, tokens=self._with_tokens and not listed.unstable)
        limit = int(os.environ.get("KVAUDIT_TAP_FILE_BYTES") or FILE_BYTES)
        self.writer = Writer(path, header, limit, logger)
        self._running: dict[str, tuple[Ticket, _Adapter, str | None, Any]] = {}
        self._any_salt = secrets.token_hex()
        self._any_digest = self._digest(self._any_salt)
        logger.info("kvaudit's tap writes a ledger of %s keys into %s", " and ".join(labels), path)

    def admit(self, request: Any) -> None:
        try:
            if request.request_id in self._running:  # more input for a request that streams it
                return
            lora, salt = request.lora_request, request.cache_salt
            adapter = () if lora is None else (lora.lora_name, lora.lora_path, lora.lora_int_id)
            # Input that is still to come may have media.
            media = request.mm_features or request.resumable or request.prompt_embeds is not None
            ticket = self.writer.admit(self._admission(adapter, salt, bool(media)))
            # The request lets go of its statistics at its first output.
            self._running[request.request_id] = ticket, adapter, salt, request.prefill_stats
        except Exception as error:
            self.writer.lose(error)

    def _admission(self, adapter: _Adapter, salt: str | None, media: bool) -> bytes:
        """A salt's digest is put into a cached line, so that a new salt costs little."""
        if self._with_tokens or not salt:
            return self._admission_line(adapter, salt, media)
        line = self._admission_line(adapter, self._any_salt, media)
        return line.replace(self._any_digest, self._digest(salt))

    @lru_cache(maxsize=1 << 12)  # noqa: B019 - a tap lives as long as its process
    def _admission_line(self, adapter: _Adapter, salt: str | None, media: bool) -> bytes:
        shown = salt if self._with_tokens else None
        return self._encoder.admission(_scope(adapter, salt), media=media, salt=shown)

    @lru_cache(maxsize=1 << 12)  # noqa: B019
    def _digest(self, salt: str) -> bytes:
        return str(self._encoder.key.value(salt)).encode()

    def finish(self, request: Any) -> None:
        try:
            if (admitted := self._running.pop(request.request_id, None)) is None:
                return
            ticket, adapter, salt, stats = admitted
            is_first_pass = stats is not None and not (request.num_preemptions or request.resumable)
            cached = stats.num_cached_tokens if is_first_pass else None
            tokens = _tokens(request)
            line = partial(
                self._record,
                adapter,
                salt,
                tokens=tokens,
                prompt=request.num_prompt_tokens,
                media=tuple(map(_media, request.mm_features or ())),
                own=request.block_hashes[:],
                serving=(request.request_id, cached, request.arrival_time),
                streamed=request.resumable,
            )
            self.writer.finish(ticket, line, len(tokens))
        except Exception as error:
            self.writer.lose(error)

    def _record(
        self,
        adapter: _Adapter,
        salt: str | None,
        tokens: Sequence[int],
        prompt: int,
        media: tuple[Media, ...],
        own: list[bytes],
        serving: tuple[str, int | None, float],
        streamed: bool,
    ) -> bytes:
        """Runs in the writer's thread."""
        tokens, output, scope = list(tokens), max(len(tokens) - prompt, 0), _scope(adapter, salt)
        served = Serving(None, *serving)
        request = Request(token_array(tokens), scope, media, output_length=output, serving=served)
        more: dict[str, Any] = {"streamed": streamed}
        if self._with_tokens:
            more |= {"salt": salt, "tokens": tokens[:prompt], "output_tokens": tokens[prompt:]}
            more["mm"] = [item._asdict() for item in media] or None
        return self._encoder.served(request, b"".join(own), **more)


def _scope(adapter: _Adapter, salt: str | None) -> Scope:
    names = "lora_name", "lora_path", "lora_id"
    return Scope.of({**dict(zip(names, adapter, strict=False)), "salt": salt})


def _tokens(request: Any) -> Sequence[int]:
    """A slice would touch an object for each token, and take half of the tap's time."""
    match getattr(request, "_all_token_ids", None):
        case list() as held:  # up to 0.33, which never change a finished request's tokens
            return held
        case array() as held:
            return copy(held)
    tokens: list[int] = request.all_token_ids[:]
    return tokens


def running_scheme(config: Any) -> Scheme:
    """The engine's scheme. It names a seed if it can, because a seed outlives an upgrade."""
    options = f"algo={config.cache_config.prefix_caching_hash_algo}"
    if lookahead := getattr(config, "num_hash_lookahead_tokens", 0):  # from 0.33
        options += f",lookahead={lookahead}"
    try:
        unseeded = get_scheme(f"vllm@{import_module('vllm').__version__}:{options}")
    except InputError:  # A build from source may have any number. Each record is checked anyway.
        unseeded = get_scheme(f"vllm@{get_engine('vllm').newest_release}:{options}")
    root = import_module("vllm.v1.core.kv_cache_utils").NONE_HASH
    rooted = get_scheme(f"{unseeded.name}:{options},root={root.hex()}")
    probe = Request(token_array([0] * (1 + rooted.reach)))
    for seed in ("", f",seed={os.environ.get('PYTHONHASHSEED')}"):
        with suppress(InputError):
            scheme = get_scheme(f"{unseeded.name}:{options}{seed}")
            if scheme.keys(probe, 1) == rooted.keys(probe, 1):
                return scheme
    return rooted


def _media(feature: Any) -> Media:
    return Media(feature.identifier, feature.mm_position.offset, feature.mm_position.length)
