"""A project's options, from `kvaudit.toml` or `[tool.kvaudit]` in the current folder."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.pipeline.options import KEY_FUNCTION_OPTIONS, REQUEST_OPTIONS, SERVER_OPTIONS

PROJECT_FILES = ("kvaudit.toml", "pyproject.toml")
"""Only the first that exists is read."""
_COMMAND_LINE_ONLY = {
    "trust-log": "it vouches for one particular log",
    "same-layout": "it vouches for one particular upgrade",
    "in-place": "it changes the cache",
    "unknown": "it removes entries",
    "reveal": "it prints salts",
    "update-lock": "it would make every check accept changed keys",
}
_SUBJECTS = {"scheme", "hasher", "installed", "digest", "server"}
"""The ways to say what `check` tests."""
_SUBJECT_OPTIONS = {*_SUBJECTS, *KEY_FUNCTION_OPTIONS, "waive"}


def project_defaults(ctx: Any, given: set[str]) -> dict[str, Any]:
    """The file's values for the command, by parameter. `given` are those on the command line."""
    file, table = _read()
    if not table:
        return {}
    group = ctx.find_root().command
    commands = {name: _options_of(command) for name, command in group.commands.items()}
    sections = {name: own for name, own in table.items() if name in commands}
    common = {key: value for key, value in table.items() if key not in sections}
    _check_keys(
        f"{file}:", common, {key for options in commands.values() for key in options}, commands
    )
    for name, section in sections.items():
        if not isinstance(section, dict):
            raise InputError(f"{file}: {name} is a command, so write [{name}] above its options")
        _check_keys(f"{file}: [{name}]", section, set(commands[name]))

    options = commands[ctx.info_name]
    chosen = _dashed(common) | _dashed(sections.get(ctx.info_name, {}))
    chosen = {key: value for key, value in chosen.items() if key in options}
    if ctx.info_name == "check":
        unwanted, own = _not_for_this_check(given, chosen), _dashed(sections.get("check", {}))
        # At the top of the file, `model` and `adapter` are options of the commands on a cache.
        unwanted |= {"model", "adapters"} - {options[key].name for key in own}
        chosen = {key: value for key, value in chosen.items() if options[key].name not in unwanted}
    if chosen:
        print(f"kvaudit: {file} sets {', '.join(chosen)}", file=sys.stderr)
    return {options[key].name: _as_typed(file, key, v, options[key]) for key, v in chosen.items()}


def _not_for_this_check(given: set[str], in_file: Iterable[str]) -> set[str]:
    on_command_line, subjects = given & _SUBJECTS, _SUBJECTS.intersection(in_file)
    is_server = "server" in (on_command_line or subjects)
    unwanted = set(KEY_FUNCTION_OPTIONS if is_server else SERVER_OPTIONS)
    unwanted.update(REQUEST_OPTIONS if "digest" in (on_command_line or subjects) else ())
    # If the command line names another subject, the file's lock and waivers do not apply.
    return unwanted | _SUBJECT_OPTIONS if on_command_line and subjects else unwanted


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
    """The command's parameters by their keys in the file: a long flag, or an argument's name."""
    return {max(each.opts, key=len).lstrip("-").replace("_", "-"): each for each in command.params}


def _dashed(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("_", "-"): value for key, value in table.items()}


def _check_keys(
    place: str, table: Mapping[str, Any], known: set[str], commands: Iterable[str] = ()
) -> None:
    for key in _dashed(table):
        if key in _COMMAND_LINE_ONLY:
            raise InputError(
                f"{place} --{key} belongs on the command line: {_COMMAND_LINE_ONLY[key]}"
            )
        if key not in known:
            close = get_close_matches(key, [*known, *commands], n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise InputError(f"{place} there is no option {key}.{hint}")


def _as_typed(file: str, key: str, value: Any, option: Any) -> Any:
    """The value as it would be typed on the command line. A table becomes NAME=VALUE items."""
    if getattr(option, "is_flag", False):
        if not isinstance(value, bool):
            raise InputError(f"{file}: {key} must be true or false")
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
