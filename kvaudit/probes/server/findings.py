"""Says what the pairs on a route showed: its findings, or why it is untested."""

from __future__ import annotations

import json
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping

from kvaudit.core.findings import Finding
from kvaudit.core.request import Location
from kvaudit.probes.server.client import Client, OutOfRequests, Refused
from kvaudit.probes.server.method import HIT_MARGIN, Counts
from kvaudit.probes.server.pairs import Pair
from kvaudit.probes.server.route_run import PairResult, RouteRun
from kvaudit.probes.server.routes import Route


def findings_on(
    run: RouteRun, client: Client, salts: Mapping[str, str]
) -> Iterator[tuple[Finding, list[Pair]]]:
    """One finding for each rule and set of fields, with all the pairs that showed it."""
    by_cause: dict[object, list[Pair]] = {}
    for pair in run.pairs:
        if run.results[pair].outcome == "fail":
            by_cause.setdefault((pair.rule, pair.fields), []).append(pair)
    for pairs in by_cause.values():
        pair, route = pairs[0], run.route
        counts = run.results[pair].counts
        assert counts is not None
        finding = Finding(
            pair.rule,
            None,
            f"On {route.path}, {pair.fault}: up to {max(counts.tests) - counts.floor:,} tokens, "
            f"in {counts.test_hits} of {len(counts.tests)} tries.",
            (Location(route.path, 0),),
            impact="wrong output" if "lora_name" in pair.fields else "leak",
            fields=pair.fields,
            commands=tuple(_curl_commands(client, route, pair, counts, salts)),
        )
        yield finding, pairs


def why_untested(run: RouteRun, count_flags: str) -> str | None:
    """The reason of the first pair that is untested, if any is, and what would settle it."""
    untested = [pair for pair in run.pairs if run.results[pair].outcome == "untested"]
    if not untested:
        return None
    reason = _reason(untested[0], run.results[untested[0]], count_flags)
    if len(untested) == len(run.pairs):
        return reason
    return f'for the pair "{untested[0].name}", {reason}'


def _reason(pair: Pair, result: PairResult, count_flags: str) -> str:
    failure, counts = result.failure, result.counts
    if isinstance(failure, OutOfRequests):
        return f"{failure}. Raise it, or test fewer routes with --route."
    if type(failure) is Refused and pair.a.salt and not result.route_failed:
        return f"{failure}. If a gateway derives the salt from the API key, use --tenant-key-env."
    if failure or counts is None:
        return f"{failure}."
    replicas = "If several replicas serve this URL, give their number with --replicas"
    if counts.test_hits:
        return (
            f"{counts.test_hits} of {len(counts.tests)} tries hit the other namespace's cache. "
            f"That is too few for a finding, but it may be a leak. {replicas}, and run it again."
        )
    if counts.control_hits:
        return (
            f"only {counts.control_hits} of {len(counts.controls)} repeated prompts hit the cache, "
            f"so a miss proves little. {replicas}. If the cache is full, try --concurrency 1."
        )
    return (
        "the server reported no cache hit even for a repeated prompt. Turn on prefix caching and "
        f"the count of cached tokens ({count_flags}). {replicas}. --route leaves out a route that "
        "has no count."
    )


def _curl_commands(
    client: Client,
    route: Route,
    pair: Pair,
    counts: Counts,
    salts: Mapping[str, str],
) -> Iterator[str]:
    """Shell lines that show the hit again. Variables stand for the prompt, salts and keys."""
    prompt = secrets.token_hex(16)
    variables = {prompt: "PROMPT"} | {salt: name for name, salt in salts.items()}
    # About one random byte in ten is a lower-case letter.
    yield f"PROMPT=$(head -c {counts.words * 40} /dev/urandom | LC_ALL=C tr -dc a-z)"
    for name, salt in salts.items():
        if any(salt in (side.salt or "") for side in (pair.a, pair.b)):
            yield f"{name}=$(openssl rand -hex 32 | head -c {len(salt)})"
    for each, side in ((route, pair.a), (route.reader, pair.b)):
        shown = side._replace(model=client.hide_secrets(side.model))
        if side.salt and not any(salt in side.salt for salt in salts.values()):
            shown = shown._replace(salt=client.hide_secrets(side.salt))  # an adapter's name
        body = json.dumps(shown.body(each, prompt))
        data = "".join(
            f'"${variables[part]}"' if part in variables else shlex.quote(part)
            for part in re.split(f"({'|'.join(variables)})", body)
        )
        key = f' -H "Authorization: Bearer ${side.key.variable}"' if side.key.value else ""
        address = shlex.quote(client.url + each.path)
        yield f"curl -sg {address} -H 'Content-Type: application/json'{key} -d {data}"
    count = ".".join(("usage", *route.reader.count_path))
    yield f"# In the second answer, {count} should be under {counts.floor + HIT_MARGIN}."
