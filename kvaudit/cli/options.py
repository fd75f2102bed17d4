"""Groups of options that several commands take."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvaudit.core.errors import InputError

if TYPE_CHECKING:
    from kvaudit.pipeline.options import AuditOptions


def option(panel: str, *flags: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=panel)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of options, whose fields Typer sees one by one."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(
            parameter.annotation
        ):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flattened(**given: Any) -> None:
        for name, group in groups.items():
            fields = [field.name for field in dataclasses.fields(group)]
            given[name] = group(**{field: given.pop(field) for field in fields})
        command(**given)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened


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


TargetArgument = Annotated[
    Path,
    typer.Argument(
        metavar="TARGET", help="A snapshot, an engine's store folder, a listing or an event file."
    ),
]
ToScheme = Annotated[
    str | None,
    option("Schemes", "--to", metavar="SCHEME", help="The scheme to compare. Default: the newest."),
]
FieldPaths = Annotated[
    list[str] | None,
    option(
        "Evidence",
        "--field",
        metavar="FIELD=PATH",
        help="Where the log keeps a field, such as tokens=body.input_ids. Repeatable.",
    ),
]
AdapterPaths = Annotated[
    list[str] | None,
    option(
        "Evidence",
        "--adapter-path",
        metavar="NAME=PATH",
        help="An adapter's path, as the engine was given it, if the log lacks it. Repeatable.",
    ),
]
TokenizerName = Annotated[
    str | None,
    option(
        "Evidence",
        "--tokenizer",
        metavar="NAME_OR_DIR",
        help="Read OpenAI request bodies and batch files with this model's tokenizer.",
    ),
]
ChatTemplate = Annotated[
    Path | None,
    option(
        "Evidence",
        "--chat-template",
        metavar="FILE",
        help="The server's chat template, if it is not the tokenizer's own.",
    ),
]
FailOn = Annotated[
    Threshold, option("Output", "--fail-on", help="Exit 1 on a finding this severe, or more.")
]


@dataclasses.dataclass(frozen=True)
class ReportFlags:
    format: Annotated[Format, option("Output", "--format", help="Form of the report.")] = (
        Format.text
    )
    output: Annotated[
        Path | None,
        option("Output", "--output", "-o", metavar="FILE", help="Write the report here."),
    ] = None


@dataclasses.dataclass(frozen=True)
class ResultFlags:
    out: Annotated[
        Path | None, option("Result", "--out", metavar="DIR", help="Write a new cache here.")
    ] = None
    in_place: Annotated[
        bool, option("Result", "--in-place", help="Change the cache itself. It can be rolled back.")
    ] = False
    dry_run: Annotated[
        bool, option("Result", "--dry-run", help="Show the plan, and check that it can be applied.")
    ] = False

    def keywords(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        str | None,
        option(
            "Model",
            "--model",
            metavar="NAME_OR_DIR",
            help="Compare pages with what this model computes. --adapter-path gives its adapters.",
        ),
    ] = None
    device: Annotated[
        str, option("Model", "--device", metavar="DEVICE", help="Where it runs, such as cuda:0.")
    ] = "cpu"

    def keywords(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def repeated(self) -> list[str]:
        device = [] if self.device == "cpu" else ["--device", self.device]
        return [] if self.model is None else ["--model", self.model, *device]


@dataclasses.dataclass(frozen=True)
class AuditFlags:
    requests: Annotated[
        list[Path] | None,
        option(
            "Evidence",
            "--requests",
            metavar="FILE",
            help="A request log, a folder of them, or - for standard input. Repeatable.",
        ),
    ] = None
    field: FieldPaths = None
    skip_bad_lines: Annotated[
        bool,
        option(
            "Evidence",
            "--skip-bad-lines",
            help="Count a log's bad lines and go on. The result is then never clean.",
        ),
    ] = False
    events: Annotated[
        list[Path] | None,
        option(
            "Evidence",
            "--events",
            metavar="FILE",
            help="An engine's KV events, or a recording of them. Repeatable.",
        ),
    ] = None
    adapter_path: AdapterPaths = None
    tokenizer: TokenizerName = None
    chat_template: ChatTemplate = None
    only: Annotated[
        str | None,
        option("Evidence", "--only", metavar="TEXT", help="Only names that contain TEXT."),
    ] = None
    min_coverage: Annotated[
        float,
        option(
            "Evidence",
            "--min-coverage",
            metavar="SHARE",
            help="How much of the cache the evidence must explain.",
        ),
    ] = 0.95
    from_scheme: Annotated[
        str | None,
        option(
            "Schemes",
            "--from",
            metavar="SCHEME",
            help="The oldest scheme that wrote here. Detected if left out.",
        ),
    ] = None
    engine: Annotated[
        str | None,
        option(
            "Schemes",
            "--engine",
            metavar="SCHEME",
            help="For LMCache: the oldest vLLM in front of it, or none if vLLM's prefix cache was "
            "off. Default: any release.",
        ),
    ] = None
    block_size: Annotated[
        int | None,
        option(
            "Schemes", "--block-size", metavar="N", help="Tokens a block. Detected if left out."
        ),
    ] = None
    entries: Annotated[
        Path | None,
        option("Output", "--entries", metavar="FILE", help="Write one JSON line an entry."),
    ] = None
    reveal: Annotated[bool, option("Output", "--reveal", help="Print salts in the report.")] = False
    jobs: Annotated[
        int | None,
        option(
            "Speed", "--jobs", "-j", metavar="N", help="Processes that hash. Default: one a core."
        ),
    ] = None
    scheduler: Annotated[
        str | None,
        option(
            "Speed",
            "--scheduler",
            metavar="ADDRESS",
            help="Hash on this Dask cluster. The log is sent to it.",
        ),
    ] = None

    def keywords(self, report: ReportFlags) -> "AuditOptions":
        return {
            "requests": self.requests or [],
            "events": self.events or [],
            "adapter_paths": assignments("--adapter-path", "NAME=PATH", self.adapter_path),
            "fields": assignments("--field", "FIELD=PATH", self.field),
            "skip_bad_lines": self.skip_bad_lines,
            "tokenizer": self.tokenizer,
            "chat_template": self.chat_template,
            "only": self.only,
            "min_coverage": self.min_coverage,
            "from_scheme": self.from_scheme,
            "engine": self.engine,
            "block_size": self.block_size,
            "entries": self.entries,
            "reveal": self.reveal,
            "pictures": report.format is Format.html,
            "jobs": self.jobs,
            "scheduler": self.scheduler,
        }

    def repeated(self) -> list[str]:
        """The words that give a following command the same evidence."""
        words: list[str] = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            declared = field.type.__metadata__[0]  # type: ignore[union-attr]
            if value != field.default and declared.rich_help_panel != "Output":
                for each in value if isinstance(value, list) else [value]:
                    words += [declared.default] if each is True else [declared.default, str(each)]
        return words


def assignments(flag: str, shape: str, given: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in given or ():
        name, _, value = item.partition("=")
        if not (name and value):
            raise InputError(f"{flag} takes {shape}")
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} gives {name} twice, with different values")
    return found
