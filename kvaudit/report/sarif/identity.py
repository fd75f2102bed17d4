"""What lets a code scanning service know a file, a run and a finding again."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from kvaudit.audit.labels import NOUNS
from kvaudit.core.findings import Finding
from kvaudit.core.request import Location
from kvaudit.core.results import CheckResult
from kvaudit.core.scope import SECRET_FIELDS
from kvaudit.report.run import Result, command
from kvaudit.stores.snapshot.manifest import MANIFEST

REPOSITORY, FILESYSTEM = "%SRCROOT%", "FILESYSTEM"

_SECRET = re.compile(rf"(^| \+ )({'|'.join(NOUNS[field] for field in SECRET_FIELDS)}) .*", re.S)
_RELEASED_WORDS = {
    "short-key": "Keys have  bits, so a tenant can construct a collision.",
    "hidden-twins": "The engine holds two blocks under one hash, so the hash leaves out something "
    "that keeps them apart. The evidence does not show what: pass every request with --requests.",
    "wrong-bytes": "Entries whose bytes are missing, short or wrong: . --entries FILE names them.",
    "wrong-key": "Entries whose recorded key is not what their record hashes to: . --entries FILE "
    "names them.",
    "other-content": "Prefixes with other tokens or media share a key ( keys).",
    "unchained": "Prefixes with other tokens or media share a key ( keys). The key leaves out the "
    "blocks before its own.",
    "concealed": "This finding was recorded with --reveal, and is shown only with it.",
}
"""By `Finding.cause`, what release 0.1.0 hashed: its message without the numbers. Never edit these.

They are not shown to anyone. A cause that is newer than that release is hashed as it is.
"""


def repository() -> Path:
    """The checkout that holds the working folder, or else that folder."""
    here = Path.cwd()
    return next((f for f in (here, *here.parents) if os.path.lexists(f / ".git")), here)


def artifact(file: str, root: Path) -> dict[str, str]:
    """Always a relative URI. A file outside the repository counts from the filesystem's root."""
    for resolve in (os.path.abspath, os.path.realpath):
        if (path := Path(resolve(file))).is_relative_to(root):
            return {"uri": _uri(path.relative_to(root)), "uriBaseId": REPOSITORY}
    return {"uri": _uri(Path(os.path.abspath(file))).lstrip("/"), "uriBaseId": FILESYSTEM}


def _uri(path: Path) -> str:
    return quote(os.fsencode(path.as_posix()))


def home(result: Result, root: Path) -> Location:
    """Where a result goes that has no line of its own. A built-in scheme is not even a file."""
    if isinstance(result, CheckResult):
        return result.source or Location(str(root / _stable_name(result)), 1)
    is_snapshot = result.kind == "snapshot"
    return Location(os.path.join(result.target, MANIFEST) if is_snapshot else result.target, 1)


def category(result: Result, root: Path) -> str:
    """An upload replaces the last one of its category, so each subject and target has its own."""
    if not isinstance(result, CheckResult):
        name = artifact(result.target, root)["uri"]
    elif result.source:
        function = result.subject.rpartition(":")[2]
        name = f"{artifact(result.source.file, root)['uri']}:{_uri(Path(function))}"
    else:
        name = _uri(Path(_stable_name(result)))
    return f"kvaudit/{command(result)}/{name}/"


def _stable_name(result: CheckResult) -> str:
    """An installed engine goes without its release, which changes with every build."""
    return result.subject if result.equals is None else re.split("[ @]", result.subject)[0]


def fingerprints(findings: Iterable[Finding]) -> Iterator[str]:
    """One for each cause, which neither a moved line, a count nor `--reveal` changes."""
    seen: Counter[str] = Counter()
    for finding in findings:
        digest = sha256(json.dumps(_cause(finding)).encode()).hexdigest()[:16]
        seen[digest] += 1
        yield f"{digest}:{seen[digest]}"


def _cause(finding: Finding) -> list[object]:
    if finding.fields:
        return [finding.rule, sorted(finding.fields)]
    # A secret's label holds its number and line, or the secret itself.
    namespaces = sorted({_SECRET.sub(r"\1\2", label) for label in finding.namespaces})
    # A finding from an older journal has no cause, but it has the released words.
    cause = finding.cause or re.sub(r"\d[\d,]*", "", finding.message)
    return [finding.rule, finding.scheme, namespaces or _RELEASED_WORDS.get(cause, cause)]
