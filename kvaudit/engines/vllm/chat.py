"""Which release of vLLM follows which rules when it renders a request body."""

from __future__ import annotations

from contextlib import suppress

from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import get_engine, get_scheme
from kvaudit.evidence.requests.text.protocol import Rules

Release = tuple[int, ...]

_SINCE: dict[str, Release] = {
    "drops_billing_line": (0, 32),
    "renders_for_echo": (0, 32),
    "follows_namespaces": (0, 33),
    "renders_for_prompt_text": (0, 35),
    "refusal_is_content": (0, 35),
    "truncation_keeps_added": (0, 36),
    "ignores_forwarded_ids": (0, 36),
}


def _defaults(release: Release) -> Rules:
    return Rules(**{name: release >= since for name, since in _SINCE.items()})


def _from(oldest: Release) -> tuple[Rules, ...]:
    releases = sorted({oldest, *(since for since in _SINCE.values() if since > oldest)})
    defaults = list(map(_defaults, releases))
    reusing = (rules._replace(ignores_forwarded_ids=False) for rules in defaults)
    return tuple(dict.fromkeys((*defaults, *reusing)))


EVERY_RELEASE = _from((0,))


def rules_since(*specs: str | None) -> tuple[Rules, ...]:
    """The rules of the oldest vLLM release that the schemes name, and of every later one.

    A log does not show the server's flags, so each release is listed with and without them.
    """
    named = []
    for spec in filter(None, specs):
        with suppress(InputError):  # it is reported with its option when the schemes are chosen
            if (scheme := get_scheme(spec)).engine == "vllm":
                named.append(scheme.release or (0,))
    return _from(min(named, default=(0,)))


def rules_of(scheme: Scheme) -> tuple[Rules, ...]:
    """The rules of the releases that the scheme covers."""
    if scheme.engine != "vllm":
        return EVERY_RELEASE
    if scheme.release:
        return (_defaults(scheme.release),)
    first_changed = get_scheme("vllm@{}.{}".format(*min(_SINCE.values())))
    names = [row.name for row in get_engine("vllm").generations if row.since]
    return (
        EVERY_RELEASE[:1]
        if scheme.name in names[: names.index(first_changed.name)]
        else EVERY_RELEASE
    )


def rules_for_hash(scheme: Scheme, engine: str | None) -> tuple[Rules, ...]:
    """For `kvaudit hash SCHEME`, whose `--engine` may name the vLLM that rendered the bodies."""
    if not engine:
        return rules_of(scheme)
    server = get_scheme(engine)
    if server.engine != "vllm" or (scheme.engine == "vllm" and scheme.release):
        raise InputError("--engine takes vllm@RELEASE, and only if SCHEME is not a vLLM release")
    return rules_of(server)
