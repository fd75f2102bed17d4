"""The options of each command, declared once for Python and the command line.

The command line reads this module to print its help, so it imports nothing heavy.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.scope import ADAPTER_FIELDS, SECRET_FIELDS
from kvaudit.core.urls import is_url, refuse_passwords
from kvaudit.files.limits import MAX_BLOCK_SIZE

if TYPE_CHECKING:
    from kvaudit.core.scheme import Scheme
    from kvaudit.probes.hasher import DigestFunction, KeyFunction

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

REQUIRABLE = (*SECRET_FIELDS, "adapter", *ADAPTER_FIELDS)
RATE_HELP = "For a URL: at most N operations a second, on a server that is in use."
JOURNAL_HELP = "For a URL: where its journals are kept. Default: ~/.local/state/kvaudit."


class Flag(NamedTuple):
    """How the command line spells an option. Without a `metavar` it is a switch."""

    names: tuple[str, ...]
    metavar: str | None
    panel: str
    help: str


def _option(panel: str, spelling: str, help: str, default: Any = None) -> Any:
    """`spelling` is like `--requests FILE`. A tuple or dict default makes the flag repeatable."""
    names = tuple(word for word in spelling.split() if word.startswith("-"))
    metavar = next((word for word in spelling.split() if word not in names), None)
    metadata = {"flag": Flag(names, metavar, panel, help)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


_evidence, _schemes, _result, _model, _remove, _output, _speed = (
    partial(_option, panel)
    for panel in ("Evidence", "Schemes", "Result", "Model", "What to remove", "Output", "Speed")
)


@dataclass(frozen=True)
class ScanOptions:
    """The options of `scan`, which `verify`, `migrate` and `invalidate` take too."""

    target: PathLike | None = None
    """Without one, `scan` audits the requests alone."""
    _: KW_ONLY
    requests: Paths = _evidence(
        "--requests FILE", "A request log, a folder of logs, or - for standard input.", ()
    )
    fields: Mapping[str, str] = _evidence(
        "--field FIELD=PATH",
        "Where to find a field in each log line, as in tokens=body.input_ids.",
        {},
    )
    skip_bad_lines: bool = _evidence(
        "--skip-bad-lines",
        "Skip unreadable log lines. If there are any, the verdict cannot be clean.",
        False,
    )
    events: Paths = _evidence("--events FILE", "An engine's KV events, or a recording of them.", ())
    adapter_paths: Mapping[str, str] = _evidence(
        "--adapter-path NAME=PATH",
        "The path that the engine loads an adapter from, if the log lacks it.",
        {},
    )
    tokenizer: PathLike | None = _evidence(
        "--tokenizer NAME_OR_DIR", "Read OpenAI request bodies with this model's tokenizer."
    )
    chat_template: PathLike | None = _evidence(
        "--chat-template FILE", "The server's chat template, if it is not the tokenizer's own."
    )
    only: str | None = _evidence("--only TEXT", "Audit only the files whose names contain TEXT.")
    min_coverage: float = _evidence(
        "--min-coverage SHARE",
        "The share of entries, from 0 to 1, that the evidence must explain.",
        0.95,
    )
    require: str | Sequence[str] = _evidence(
        "--require FIELD", "Report the requests that lack this field, such as salt or adapter.", ()
    )
    from_scheme: str | None = _schemes(
        "--from SCHEME",
        "The oldest release that wrote to the cache, such as vllm@0.30. Default: detected.",
    )
    to_scheme: str | None = _schemes(
        "--to SCHEME", "The release that you plan to upgrade to. Default: the newest."
    )
    engine: str | None = _schemes(
        "--engine SCHEME",
        "For a store behind another engine, such as LMCache behind vLLM: that engine's oldest "
        "release, or none if its prefix cache was off. Default: any release.",
    )
    block_size: int | None = _schemes("--block-size N", "Tokens in a block. Default: detected.")
    entries: PathLike | None = _output("--entries FILE", "Write one JSON line for each entry.")
    reveal: bool = _output("--reveal", "Print salts in the report.", False)
    jobs: int | None = _speed(
        "--jobs -j N", "How many processes hash the log. Default: one for each core."
    )
    scheduler: str | None = _speed(
        "--scheduler ADDRESS", "Hash on this Dask cluster. The log is sent to it."
    )
    rate: float | None = _speed("--rate N", RATE_HELP)
    journal: PathLike | None = _output("--journal DIR", JOURNAL_HELP)
    executor: Executor | None = None
    """Any executor to hash on. It is left open."""
    pictures: bool = False
    """Also gather what the HTML report draws, as `--format html` does."""

    def __post_init__(self) -> None:
        check_target(self.target, self.journal, self.rate)
        refuse_passwords(*self.inputs)
        if self.block_size is not None and not 1 <= self.block_size <= MAX_BLOCK_SIZE:
            raise InputError(f"--block-size must be between 1 and {MAX_BLOCK_SIZE:,}")
        if self.jobs is not None and self.jobs < 1:
            raise InputError("--jobs must be 1 or more")
        if self.scheduler and self.executor:
            raise InputError("give a scheduler or an executor, not both")
        if not 0 <= self.min_coverage <= 1:
            raise InputError("--min-coverage must be between 0 and 1")
        if not set(names(self.require)) <= set(REQUIRABLE):
            raise InputError(f"--require takes one of {', '.join(REQUIRABLE)}")
        if self.target is None and not paths(self.requests):
            raise InputError("give a TARGET, or --requests to audit requests without a cache")
        if self.target is None and self.only:
            raise InputError("--only filters file names, so it needs a TARGET")

    @property
    def names_entries(self) -> bool:
        """Whether the command needs each entry's old and new name, which cost memory."""
        return self.entries is not None

    @property
    def uses_model(self) -> bool:
        return False

    @property
    def inputs(self) -> list[Path]:
        """The files and folders that the command reads, apart from its target."""
        return paths(self.requests, self.events, self.chat_template, self.tokenizer)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ScanOptions):
    target: PathLike = field(kw_only=False)
    model: PathLike | None = _model(
        "--model NAME_OR_DIR",
        "Compare pages with what this model computes. --adapter-path says where its adapters are.",
    )
    device: str = _model("--device DEVICE", "Where the model runs, such as cuda:0.", "cpu")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is None and self.device != "cpu":
            raise InputError("--device needs --model")

    @property
    def uses_model(self) -> bool:
        return self.model is not None

    @property
    def inputs(self) -> list[Path]:
        adapters = list(self.adapter_paths.values()) if self.model else None
        return [*super().inputs, *paths(self.model, adapters)]


@dataclass(frozen=True, kw_only=True)
class WriteOptions(ScanOptions):
    target: PathLike = field(kw_only=False)
    out: PathLike | None = _result("--out DIR", "Write a new cache here.")
    in_place: bool = _result(
        "--in-place", "Change the cache itself. `kvaudit rollback` undoes it.", False
    )
    dry_run: bool = _result("--dry-run", "Show the plan, and check that it can be applied.", False)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(ModelOptions):
    sample: int | None = _model("--sample N", "Compare only N entries, drawn at random.")

    def __post_init__(self) -> None:
        if self.sample is not None and self.model is None:
            raise InputError("--sample needs --model")
        if self.sample is not None and self.sample < 1:
            raise InputError("--sample must be 1 or more")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class MigrateOptions(ModelOptions, WriteOptions):
    to_scheme: str = field(
        metadata=_schemes("--to SCHEME", "The new release, such as vllm@0.31.").metadata
    )
    trust_log: bool = _evidence(
        "--trust-log",
        "Confirm that the evidence has every request since the cache was empty.",
        False,
    )
    like: PathLike | None = _result(
        "--like CONFIG_JSON",
        "Name the migrated folder as in this config.json, from a store of the new vLLM.",
    )
    new_adapter_paths: Mapping[str, str] = _result(
        "--new-adapter-path NAME=PATH",
        "Where the new release loads an adapter from, if that has changed.",
        {},
    )
    model_name: str | None = _result(
        "--model-name NAME", "The model as LMCache spells it, if names on S3 have _ for its /."
    )
    same_layout: bool = _result(
        "--same-layout",
        "Confirm that the new SGLang is set to the old release's page layout.",
        False,
    )

    @property
    def names_entries(self) -> bool:
        return True

    @property
    def inputs(self) -> list[Path]:
        return [*super().inputs, *paths(self.like)]


@dataclass(frozen=True, kw_only=True)
class InvalidateOptions(WriteOptions):
    adapters: str | Sequence[str] = _remove("--adapter NAME", "An adapter's name, path or id.", ())
    salt_files: Paths = _remove(
        "--salt-file FILE", "A file of tenants, with one salt on each line.", ()
    )
    prompts: Paths = _remove(
        "--prompts FILE", "A file of requests, in the format of a request log.", ()
    )
    unknown: bool = _remove("--unknown", "Every entry that the evidence does not explain.", False)
    receipt: PathLike | None = _output("--receipt FILE", "Write a JSON record of what was removed.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.receipt is not None and self.dry_run:
            raise InputError("--dry-run removes nothing, so it cannot write a --receipt")

    @property
    def inputs(self) -> list[Path]:
        return [*super().inputs, *paths(self.salt_files, self.prompts)]


@dataclass(frozen=True)
class LedgerOptions:
    scheme: str
    _: KW_ONLY
    requests: Paths
    block_size: int
    output: PathLike
    fields: Mapping[str, str] = field(default_factory=dict)
    adapter_paths: Mapping[str, str] = field(default_factory=dict)


_subject, _server, _gate = (
    partial(_option, panel) for panel in ("What to check", "A running server", "Release gate")
)
SERVER_OPTIONS = (
    "model",
    "adapters",
    "routes",
    "replicas",
    "tenant_key_envs",
    "max_requests",
    "concurrency",
)
"""The options of `check` that need `server`."""
KEY_FUNCTION_OPTIONS = ("fields", "python", "seed", "lock", "against")
"""Those that do not go with it."""
REQUEST_OPTIONS = ("fields", "lock", "against")
"""Those that do not go with `digest`."""


@dataclass(frozen=True)
class CheckOptions:
    scheme: str | Scheme | None = None
    _: KW_ONLY
    hasher: str | KeyFunction | None = _subject(
        "--hasher FILE.py:FUNCTION", "Your own key function."
    )
    fields: str | Iterable[str] | None = _subject(
        "--fields LIST", "The request fields that it takes, such as lora_id:int,salt."
    )
    installed: str | None = _subject(
        "--installed ENGINE", "Run an installed engine's own code, such as vllm or sglang."
    )
    digest: str | DigestFunction | None = _subject(
        "--digest FILE.py:FUNCTION", "Your function that gives a media input its id."
    )
    against: str | Scheme | KeyFunction | None = _subject(
        "--against OTHER",
        "A router's or connector's FILE.py:FUNCTION, or a scheme. It must agree with the key "
        "function on which requests are equal.",
    )
    python: str | None = _subject(
        "--python PATH", "The Python to run the key function or engine in."
    )
    seed: str | None = _subject("--seed N", "The PYTHONHASHSEED to run it with. Default: unset.")
    timeout: float | None = _subject("--timeout SECONDS", "How long to wait for each answer.")
    block_size: int = _subject("--block-size N", "Tokens in a block.", 16)
    server: str | None = _server(
        "--server URL", "Test a deployment by its cache hits. OPENAI_API_KEY holds its key."
    )
    model: str | None = _server("--model NAME", "The base model. Default: the first that it lists.")
    adapters: str | Iterable[str] = _server(
        "--adapter NAME", "An adapter to test. Default: two of those that it lists.", ()
    )
    routes: str | Iterable[str] = _server(
        "--route NAME",
        "Test only this route: completions, chat, responses, messages, scoring or cohere. "
        "Default: each that the server has, except cohere.",
        (),
    )
    replicas: int | None = _server("--replicas N", "The replicas behind the URL. Default: 1.")
    tenant_key_envs: str | Iterable[str] = _server(
        "--tenant-key-env VAR",
        "If a gateway derives the salt from the API key: give this twice, with the variables that "
        "hold two tenants' keys.",
        (),
    )
    max_requests: int | None = _server(
        "--max-requests N", "Stop after this many requests. Default: 5,000 for each replica."
    )
    concurrency: int | None = _server("--concurrency N", "Requests in flight at once. Default: 4.")
    lock: PathLike | None = _gate("--lock FILE", "Fail if the keys differ from this lock file.")
    update_lock: bool = _gate("--update-lock", "Write the current keys to the lock file.", False)
    waive: str | Iterable[str] = _gate("--waive RULE[:FIELD]", "Accept a finding.", ())

    def __post_init__(self) -> None:
        subjects = self.scheme, self.hasher, self.installed, self.digest, self.server
        is_scheme = self.scheme is not None
        if subjects.count(None) != len(subjects) - 1:
            raise InputError("give one of SCHEME, --hasher, --installed, --digest, --server")
        if self.hasher is None and self.fields is not None:
            raise InputError("--fields needs --hasher")
        if is_scheme and self.python is not None and not self.against_file:
            raise InputError("--python is for a function in a file, and for --installed")
        if is_scheme and self.seed is not None:
            raise InputError("give a scheme's seed as SCHEME:seed=VALUE")
        if not (self.timeout is None or 0 < self.timeout < 1e6):
            raise InputError("--timeout is a positive number of seconds")
        if self.block_size not in range(4, 1025):
            raise InputError("--block-size must be between 4 and 1024")
        if self.update_lock and self.lock is None:
            raise InputError("--update-lock needs --lock FILE")
        for name in "replicas", "concurrency":
            if getattr(self, name) not in (None, *range(1, 257)):
                raise InputError(f"--{name} must be between 1 and 256")
        if self.max_requests is not None and self.max_requests < 1:
            raise InputError("--max-requests must be 1 or more")
        self._refuse_options_of_other_subjects()

    def _refuse_options_of_other_subjects(self) -> None:
        is_server = self.server is not None
        for name in REQUEST_OPTIONS if self.digest is not None else ():
            if getattr(self, name) is not None:
                raise InputError(f"--{name} does not go with --digest")
        for name in KEY_FUNCTION_OPTIONS if is_server else SERVER_OPTIONS:
            if getattr(self, name) not in (None, (), []):
                flag = self.__dataclass_fields__[name].metadata["flag"].names[0]
                problem = "does not go with --server" if is_server else "needs --server"
                raise InputError(f"{flag} {problem}")

    @property
    def against_file(self) -> str | None:
        """The file that `against` names, if it is not a scheme or a function."""
        match = isinstance(self.against, str) and re.fullmatch(r"(.*\.py)(:[^:]*)?", self.against)
        return match[1] if match else None


def check_target(target: PathLike | None, journal: PathLike | None, rate: float | None) -> None:
    refuse_passwords(target, journal)
    if not is_url(target) and (journal, rate) != (None, None):
        raise InputError("--journal and --rate need a URL as the TARGET")


def names(given: str | Iterable[str]) -> list[str]:
    """The values of a repeatable option, each once. Python callers may give just one."""
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def paths(*given: Paths | None) -> list[Path]:
    """Each of `given` is a path, a sequence of paths, or None."""
    lists = ([each] if isinstance(each, str | os.PathLike) else each or () for each in given)
    return [Path(path) for each in lists for path in each]
