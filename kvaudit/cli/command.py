"""What every command shares: its help, a project's defaults, and a check of its outputs."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from kvaudit.cli.project import PROJECT_FILES, project_defaults

_LAST_GROUPS = ("Output", "Speed", "Options")
_OUTPUTS = {"output": "-o", "entries": "--entries", "out": "--out"}
"""By parameter."""
_PATHS = ("FILE", "DIR", "PATH", "NAME_OR_DIR", "CONFIG_JSON")
"""An option that takes one of these, and is no output, is an input."""


class Command(TyperCommand):
    """Typer's own groups need Rich, which would double the time that `--help` takes."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not (ctx.resilient_parsing or set(args) & set(ctx.help_option_names)):
            values, _, _ = self.make_parser(ctx).parse_args(list(args))
            given = {name for name, value in values.items() if isinstance(value, str)}
            ctx.default_map = project_defaults(ctx, given)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        _check_outputs(ctx.params, self.params)
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = []
        for each in self.params:
            is_argument = each.param_type_name == "argument"
            word = _spelling(each, is_argument).rpartition(", ")[2] + "..." * (each.nargs == -1)
            if is_argument or each.required:
                pieces.append(word if each.required else f"[{word}]")
        return [*pieces, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        for parameter in self.get_params(ctx):
            is_argument = parameter.param_type_name == "argument"
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            row = _spelling(parameter, is_argument), " ".join(_description(parameter))
            groups.setdefault("Arguments" if is_argument else title, []).append(row)
        last = [title for title in _LAST_GROUPS if title in groups]
        for title in [*(title for title in groups if title not in last), *last]:
            if groups[title]:
                with formatter.section(title):
                    formatter.write_dl(groups[title], col_max=26)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Example"):
            for line in (self.epilog or "").splitlines():  # never wrapped, so it can be copied
                formatter.write(f"  {line}\n")


def _check_outputs(values: dict[str, Any], parameters: list[Any]) -> None:
    options = _OUTPUTS | ({"lock": "--lock"} if values.get("update_lock") else {})
    outputs = {option: Path(values[name]) for name, option in options.items() if values.get(name)}
    if not outputs:
        return
    from kvaudit.files.output import check_distinct, check_output

    check_distinct({"standard output": None if "-o" in outputs else "/dev/stdout", **outputs})
    given = [values[p.name] for p in parameters if p.metavar in _PATHS and p.name not in options]
    given += PROJECT_FILES, (values.get("hasher") or "").rpartition(":")[0]
    if values.get("model"):  # only then are adapters read
        given += (each.partition("=")[2] for each in values.get("adapter_path") or ())
    inputs = [
        Path(path)
        for each in filter(None, given)
        for path in (each if isinstance(each, list | tuple) else [each])
    ]
    cache = Path(values["target"]) if "target" in values else None
    for option, path in outputs.items():
        if option != "--out":  # it never replaces anything
            check_output(path, inputs, cache)


def _spelling(parameter: Any, is_argument: bool) -> str:
    if is_argument:
        return str(parameter.metavar or parameter.name.upper()).strip("[].")
    flags = ", ".join(sorted(parameter.opts, key=len))
    if isinstance(parameter.default, Enum):
        return f"{flags} {type(parameter.default).__name__.upper()}"
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or 'VALUE'}"


def _description(parameter: Any) -> Iterator[str]:
    default = parameter.default
    yield parameter.help or ""
    if isinstance(default, Enum):
        yield f"One of {', '.join(each.value for each in type(default))}. Default: {default.value}."
    elif isinstance(default, int | float | str) and default and "Default" not in parameter.help:
        yield f"Default: {default}."
