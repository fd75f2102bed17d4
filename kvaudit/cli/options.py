"""Builds the commands' parameters from the options that `pipeline/options.py` declares."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from kvaudit.core.errors import InputError
from kvaudit.core.urls import is_url
from kvaudit.pipeline.options import CheckOptions, Flag, MigrateOptions, ScanOptions

CommandFunction = Callable[..., None]
Options = ScanOptions | CheckOptions

_PATH_METAVARS = ("FILE", "DIR", "CONFIG_JSON")
_LAST_PANELS = ("Output", "Speed")
_NOT_REPEATED = ("out", "in_place", "dry_run", "trust_log", "entries", "reveal", "require")
"""Options of `migrate` that a suggested command does not take over from this one."""


class Format(str, Enum):
    """Each is the name of a module in `kvaudit.report`."""

    text = "text"
    json = "json"
    sarif = "sarif"
    junit = "junit"
    html = "html"


class Threshold(str, Enum):
    low = "low"
    medium = "medium"
    high = "high"


def option(panel: str | None, *names: str, help: str, metavar: str | None = None) -> Any:
    """Without a `metavar` it is a switch, beside which Typer would print <bool>."""
    plain = help.replace("[", r"\[")  # rich would take [word] for a style, and drop it
    return typer.Option(*names, help=plain, metavar=metavar or "", rich_help_panel=panel)


ReportFormat = Annotated[
    Format,
    option("Output", "--format", metavar="FORMAT", help=f"One of {', '.join(Format)}."),
]
ReportFile = Annotated[
    Path | None, option("Output", "--output", "-o", metavar="FILE", help="Write the report here.")
]
FailOn = Annotated[
    Threshold,
    option(
        "Output",
        "--fail-on",
        metavar="SEVERITY",
        help=f"Exit 1 on a finding of this severity or higher: {', '.join(Threshold)}.",
    ),
]


def path_or_url(target: str | None) -> Path | str | None:
    return target if target is None or is_url(target) else Path(target)


def option_of_scan(name: str) -> Any:
    """The flag of a field of `ScanOptions`, for another command that takes it too."""
    (field,) = (field for field in dataclasses.fields(ScanOptions) if field.name == name)
    return _option_for(field)


def with_options(
    declared: type[Options],
    argument: str = "A snapshot, a store's folder or URL, a listing of one, or an event file.",
) -> Callable[[CommandFunction], CommandFunction]:
    """Gives a command the flags of `declared`, and its first field as an argument with this help.

    The command gets them as its first parameter, in one instance of `declared`.
    """
    first = dataclasses.fields(declared)[0]

    def decorate(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            values = {f.name: _parsed(f, given.pop(f.name)) for f in _flag_fields(declared)}
            command(declared(given.pop(first.name), **values), **given)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [
            _parameter(first, typer.Argument(metavar=first.name.upper(), help=argument)),
            *(_parameter(field, _option_for(field)) for field in _flag_fields(declared)),
            *(each.replace(kind=each.KEYWORD_ONLY) for each in own),
        ]
        # Typer shows the panels in the order of their first options.
        parameters.sort(key=lambda each: [_panel(each) == last for last in _LAST_PANELS[::-1]])
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def keywords(options: Options) -> dict[str, Any]:
    """The arguments for the command's function in `kvaudit.api`."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}


def words_to_repeat(options: ScanOptions) -> list[str]:
    """The flags that give a suggested `kvaudit migrate` the same evidence and settings."""
    words: list[str] = []
    for field in _flag_fields(type(options)):
        value, flag = getattr(options, field.name), field.metadata["flag"].names[0]
        is_for_migrate = field.name in MigrateOptions.__dataclass_fields__
        if not is_for_migrate or field.name in _NOT_REPEATED or value == field.default:
            continue
        if isinstance(value, Mapping):
            value = tuple(f"{name}={each}" for name, each in value.items())
        for each in value if isinstance(value, tuple) else [value]:
            words += [flag] if each is True else [flag, str(each)]
    return words


def assignments(flag: str, shape: str, given: Sequence[str] | None) -> dict[str, str]:
    """Parses the values of a repeated flag whose `shape` is like NAME=VALUE."""
    found: dict[str, str] = {}
    for item in given or ():
        name, _, value = item.partition("=")
        if not (name and value):
            raise InputError(f"{flag} takes {shape}")
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} gives {name} twice, with different values")
    return found


def _flag_fields(declared: type[Options]) -> Iterator[dataclasses.Field[Any]]:
    return (field for field in dataclasses.fields(declared) if "flag" in field.metadata)


def _is_repeatable(field: dataclasses.Field[Any]) -> bool:
    return field.default == () or field.default_factory is dict


def _option_for(field: dataclasses.Field[Any]) -> Any:
    flag: Flag = field.metadata["flag"]
    help = f"{flag.help} Repeatable." if _is_repeatable(field) else flag.help
    return option(flag.panel, *flag.names, help=help, metavar=flag.metavar)


def _parameter(field: dataclasses.Field[Any], declaration: Any) -> inspect.Parameter:
    accepted = str(field.type).split(" | ")  # as text: evaluating it would import NumPy
    kind: Any = next((each for each in (bool, int, float) if each.__name__ in accepted), str)
    if declaration.metavar in _PATH_METAVARS:
        kind = Path
    if declaration.metavar == "TARGET":
        declaration.callback = path_or_url
    default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
    if _is_repeatable(field):
        kind, default = list[kind], None
    annotation = Annotated[kind, declaration]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _panel(parameter: inspect.Parameter) -> str | None:
    panel: str | None = parameter.annotation.__metadata__[0].rich_help_panel
    return panel


def _parsed(field: dataclasses.Field[Any], value: Any) -> Any:
    """What Typer gives for a flag, as its field wants it."""
    if field.default_factory is dict:
        flag = field.metadata["flag"]
        return assignments(flag.names[0], flag.metavar, value)
    return tuple(value or ()) if _is_repeatable(field) else value
