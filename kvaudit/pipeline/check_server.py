"""`check --server`: tests a running deployment for cache hits across tenants and adapters."""

from __future__ import annotations

import asyncio
import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from anyio.from_thread import start_blocking_portal

from kvaudit.audit.labels import listing
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.findings import Finding
from kvaudit.core.progress import Stage, progress
from kvaudit.core.results import CheckResult, PairOutcome, RouteResult
from kvaudit.engines.catalog import all_engines
from kvaudit.pipeline.options import CheckOptions, names
from kvaudit.probes.scoreboard import Waiver, waive
from kvaudit.probes.server.client import ApiKey, Client, base_url
from kvaudit.probes.server.discovery import Models, discover
from kvaudit.probes.server.findings import findings_on, why_untested
from kvaudit.probes.server.pairs import Namespace, Pair, pairs_for, random_salts
from kvaudit.probes.server.route_run import Fleet, RouteRun
from kvaudit.probes.server.routes import ROUTES, Route

KEY_VARIABLE = "OPENAI_API_KEY"
REQUESTS_PER_REPLICA = 5000
CONCURRENCY = 4
TIMEOUT_SECONDS = 30.0


@dataclass(frozen=True)
class _Settings:
    """The options, checked and with their defaults filled in."""

    url: str
    key: ApiKey
    tenants: Sequence[ApiKey]
    routes: Sequence[Route]
    replicas: int
    max_requests: int
    concurrency: int

    @classmethod
    def of(cls, options: CheckOptions) -> _Settings:
        if re.search("[\ud800-\udfff]", "".join([options.model or "", *names(options.adapters)])):
            raise InputError("--model and --adapter must be valid UTF-8")
        tenants = _tenant_keys(names(options.tenant_key_envs))
        key, replicas = _read_key(KEY_VARIABLE), options.replicas or 1
        return cls(
            base_url(options.server or ""),
            tenants[0] if tenants and not key.value else key,
            tenants,
            _routes(names(options.routes)),
            replicas,
            options.max_requests or REQUESTS_PER_REPLICA * replicas,
            options.concurrency or CONCURRENCY,
        )


class _Tested(NamedTuple):
    models: Models
    runs: list[RouteRun]
    findings: dict[Finding, list[Pair]]
    """Each with the pairs that showed it."""
    requests: int


def announcement(options: CheckOptions) -> str:
    """What the operator should know before the first request is sent."""
    settings = _Settings.of(options)
    return (
        f"sending at most {settings.max_requests:,} requests to {settings.url}, "
        f"{settings.concurrency} at a time, each for one output token"
    )


def check_server(options: CheckOptions) -> CheckResult:
    settings, waivers = _Settings.of(options), list(map(Waiver.parse, names(options.waive)))
    tested = _test(settings, options)
    are_named = bool(names(options.routes))
    runs = [run for run in tested.runs if are_named or not run.is_absent]
    if not tested.findings and all(run.has_failed for run in runs):
        failures = (str(run.first_failure) for run in runs or tested.runs)
        reasons = "; ".join(dict.fromkeys(failures))
        raise OperationFailed(f"no route of {settings.url} could be tested: {reasons}")

    waived, stale = waive(waivers, list(tested.findings))
    count_flags = _count_flags(tested.models.owner)
    gaps = {run: why_untested(run, count_flags) for run in runs}
    return CheckResult(
        subject=settings.url,
        source=None,
        block_size=0,
        table={},
        requests=tested.requests,
        findings=tuple(finding for finding in tested.findings if finding not in waived),
        waived=tuple(waived),
        stale_waivers=tuple(stale),
        untested=tuple(_not_tested(tested, runs, options.replicas)),
        doubts=tuple(_doubts(gaps)),
        routes=tuple(_route_result(run, tested, waived, gaps[run]) for run in runs),
    )


def _test(settings: _Settings, options: CheckOptions) -> _Tested:
    salts = random_salts()
    client = Client(
        settings.url,
        max_requests=settings.max_requests,
        concurrency=settings.concurrency,
        timeout=options.timeout or TIMEOUT_SECONDS,
        secrets=[*(key.value for key in (settings.key, *settings.tenants)), *salts.values()],
    )
    prefixes = {each.name: each.server.adapter_prefix for each in all_engines() if each.server}
    # The event loop has a thread of its own, since the caller may be inside one already.
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(aclosing(client)),
    ):
        named = options.model, names(options.adapters)
        models = portal.call(discover, client, settings.key, *named, prefixes)
        base = Namespace(models.base, settings.key)
        pairs = pairs_for(base, models.adapters, settings.tenants, salts)
        runs = [RouteRun(route, pairs) for route in settings.routes]

        async def run_all(advance: Callable[[int], None]) -> None:
            fleet = Fleet(client, settings.replicas, random.Random(), advance)
            await asyncio.gather(*(run.run(fleet, base) for run in runs))

        with progress(Stage("Testing", "pairs", sum(len(run.pairs) for run in runs))) as advance:
            portal.call(run_all, advance)
    findings = {each: by for run in runs for each, by in findings_on(run, client, salts)}
    return _Tested(models, runs, findings, client.sent)


def _read_key(variable: str) -> ApiKey:
    value = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", value):
        raise InputError(f"{variable} holds a space or another character that no API key has")
    return ApiKey(variable, value)


def _tenant_keys(variables: Sequence[str]) -> list[ApiKey]:
    if len(variables) not in (0, 2):
        raise InputError("give --tenant-key-env twice, with a different variable each time")
    for place, name in zip(("first", "second"), variables, strict=False):
        if not (re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and os.environ.get(name, "").strip()):
            # The user may have typed the key itself, so only a typical name is repeated.
            shown = name if re.fullmatch(r"[A-Z][A-Z_]*\d{0,3}", name) else f"the {place} one"
            raise InputError(
                f"--tenant-key-env takes an environment variable's name, and {shown} is not set"
            )
    keys = list(map(_read_key, variables))
    if keys and keys[0].value == keys[1].value:
        raise InputError(f"{' and '.join(variables)} hold the same key. Give two tenants' keys")
    return keys


def _routes(named: Sequence[str]) -> list[Route]:
    if unknown := [name for name in named if name not in ROUTES]:
        raise InputError(f"--route takes one of {', '.join(ROUTES)}, not {unknown[0]!r}")
    if named:
        return [route for route in ROUTES.values() if route.name in named]
    return [route for route in ROUTES.values() if not route.only_when_named]


def _count_flags(owner: str) -> str:
    servers = {each.name: (each.title, each.server) for each in all_engines() if each.server}
    chosen = [servers[owner]] if owner in servers else servers.values()
    return ", ".join(f"{title} needs {server.count_flag}" for title, server in chosen)


def _route_result(
    run: RouteRun, tested: _Tested, waived: Sequence[Finding], gap: str | None
) -> RouteResult:
    route = run.route
    found = [each for each in tested.findings if each.locations[0].file == route.path]
    excused = [pair for each in found if each in waived for pair in tested.findings[each]]
    pairs: dict[str, PairOutcome] = {
        pair.name: "waived" if pair in excused else run.results[pair].outcome for pair in run.pairs
    }
    if failed := [name for name, outcome in pairs.items() if outcome == "fail"]:
        reason = f"These pairs share a cache: {'; '.join(failed)}."
        return RouteResult(route.name, route.path, "findings", reason, pairs)
    if gap:
        return RouteResult(route.name, route.path, "untested", gap, pairs)
    reason = "Repeated prompts hit the cache, and no other namespace's prompt did."
    reason = "Its only findings are waived." if found else reason
    return RouteResult(route.name, route.path, "clean", reason, pairs)


def _doubts(gaps: dict[RouteRun, str | None]) -> Iterator[str]:
    """One for each reason, however many routes have it."""
    for reason in filter(None, dict.fromkeys(gaps.values())):
        routes = [run.route.name for run, gap in gaps.items() if gap == reason]
        yield f"Not tested on {listing(routes, len(routes))}: {reason}"


def _not_tested(tested: _Tested, runs: Sequence[RouteRun], replicas: int | None) -> Iterator[str]:
    if replicas is None:
        yield "other replicas. If several serve this URL, give their number with --replicas"
    if not tested.models.adapters:
        yield "adapters: the server lists none. If it has some, name them with --adapter"
    if count := tested.models.left_out:
        yield f"{count:,} more of the server's adapters. To test others, name them with --adapter"
    if absent := [run.route.path for run in tested.runs if run not in runs]:
        yield f"routes that the server does not have: {', '.join(absent)}"
