"""A project's options, from `kvaudit.toml` or `[tool.kvaudit]` in the current folder."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError, OperationFailed

PROJECT_FILES = ("kvaudit.toml", "pyproject.toml")
"""Only the first that exists is read."""
_TYPED_EACH_TIME = {
    "trust-log": "it is the operator's word about one log",
    "same-layout": "it is the operator's word about one upgrade",
    "in-place": "it changes the cache",
    "unknown": "it removes entries",
    "reveal": "it prints salts",
    "update-lock": "it would turn the gate off",
}
_SUBJECTS = {"scheme", "hasher", "installed"}
_OF_A_SUBJECT = {*_SUBJECTS, "fields", "python", "seed", "lock", "waive"}


def project_defaults(ctx: Any, given: set[str]) -> dict[str, Any]:
    """By parameter of the context's command. `given` are those on the command line."""
    file, table = _read()
    if not table:
        return {}
    group = ctx.find_root().command
    commands = {name: _options_of(command) for name, command in group.commands.items()}
    sections = {name: own for name, own in table.items() if name in commands}
    common = {key: value for key, value in table.items() if key not in sections}
    _check(f"{file}:", common, {key for options in commands.values() for key in options}, commands)
    for name, section in sections.items():
        if not isinstance(section, dict):
            raise InputError(f"{file}: {name} is a command, so write [{name}] above its options")
        _check(f"{file}: [{name}]", section, set(commands[name]), {})

    options = commands[ctx.info_name]
    chosen = _dashed(common) | _dashed(sections.get(ctx.info_name, {}))
    chosen = {key: value for key, value in chosen.items() if key in options}
    if given & _SUBJECTS and chosen.keys() & _SUBJECTS:  # its lock and waivers are not this one's
        chosen = {key: value for key, value in chosen.items() if key not in _OF_A_SUBJECT}
    if chosen:
        print(f"kvaudit: {file} sets {', '.join(chosen)}", file=sys.stderr)
    return {options[key].name: _spelled(file, key, v, options[key]) for key, v in chosen.items()}


def _read() -> tuple[str, dict[str, Any]]:
    for name in filter(os.path.isfile, PROJECT_FILES):
        document = _parse(name)
        tools = document.get("tool")
        own = tools.get("kvaudit") if isinstance(tools, dict) else None
        if own is None:
            return name, document if name == "kvaudit.toml" else {}
        if not isinstance(own, dict):
            raise InputError(f"{name}: tool.kvaudit must be a table of options")
        return name, own
    return "", {}


def _parse(name: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        data = Path(name).read_bytes()
    except OSError as error:
        raise OperationFailed(f"{name}: cannot be read: {error.strerror}") from None
    try:
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
    except (ValueError, RecursionError) as error:
        if name == "pyproject.toml" and b"kvaudit" not in data.replace(b"\0", b""):
            return {}  # broken, but it holds no option of ours in any spelling
        raise InputError(f"{name}: not valid TOML: {error}") from None


def _options_of(command: Any) -> dict[str, Any]:
    """By long flag, without its dashes. An argument goes by its name."""
    return {max(each.opts, key=len).lstrip("-").replace("_", "-"): each for each in command.params}


def _dashed(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("_", "-"): value for key, value in table.items()}


def _check(place: str, table: Mapping[str, Any], known: set[str], also: Mapping[str, Any]) -> None:
    for key in _dashed(table):
        if key in _TYPED_EACH_TIME:
            raise InputError(
                f"{place} --{key} belongs on the command line: {_TYPED_EACH_TIME[key]}"
            )
        if key not in known:
            close = get_close_matches(key, [*known, *also], n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise InputError(f"{place} there is no option {key}.{hint}")


def _spelled(file: str, key: str, value: Any, option: Any) -> Any:
    """As on the command line. A table stands for NAME=VALUE, again and again."""
    if getattr(option, "is_flag", False):
        if not isinstance(value, bool):
            raise InputError(f"{file}: {key} is true or false")
        return value
    if isinstance(value, dict):
        value = [f"{name}={each}" for name, each in value.items()]
    if option.multiple or option.nargs == -1:
        return list(map(str, value if isinstance(value, list) else [value]))
    if key == "fields" and isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, list | bool):
        raise InputError(f"{file}: {key} takes one string or number")
    return str(value)
