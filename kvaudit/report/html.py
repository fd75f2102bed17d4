"""The HTML report: one file that runs no script and loads nothing. `templates/` has its markup."""

from __future__ import annotations

import re
from base64 import b64encode
from datetime import datetime, timezone
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from kvaudit.audit.labels import listing
from kvaudit.core.entries import UNSAFE
from kvaudit.core.results import CheckResult
from kvaudit.engines.catalog import scheme_label
from kvaudit.report import common, pictures, words
from kvaudit.report.common import Result, Run, counted, printable
from kvaudit.report.rules import GUIDES

LONGEST_NAME = 160
LONGEST_SENTENCE = 2000
_CODE = re.compile(r"(`[^`]+`|(?<!\S)--[a-z][a-z-]*)")
"""What a sentence sets as code: options, and words in backticks."""


def dumps(result: Result, run: Run) -> str:
    style = (files("kvaudit.report") / "templates/style.css").read_text("ascii")
    template = "check.html" if isinstance(result, CheckResult) else "cache.html"
    page = _TEMPLATES.get_template(template).render(
        result=result,
        today=datetime.now(timezone.utc).date(),
        steps=words.steps(result, run.repeated),
        style=Markup(style),
        style_digest=b64encode(sha256(style.encode()).digest()).decode(),
        links={},  # for the top of the page; each section adds its own
    )
    # In ASCII, the page survives whatever encoding standard output has.
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"


def _clip(text: str, longest: int = LONGEST_SENTENCE) -> str:
    """Cuts in the middle, because names tend to differ at their ends."""
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 :]}"


def _spell_out_controls(value: object) -> object:
    """Jinja passes every value through this before it escapes it. A macro's markup is done."""
    return value if isinstance(value, Markup) else printable(str(value))


_TEMPLATES = Environment(
    loader=PackageLoader("kvaudit.report"),
    autoescape=True,
    finalize=_spell_out_controls,
    undefined=StrictUndefined,
    extensions=["jinja2.ext.do"],
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    clip=_clip,
    clip_name=lambda name: _clip(name, LONGEST_NAME),
    counted=counted,
    listing=listing,
    number="{:,}".format,
    split_code=_CODE.split,
    total=lambda counts: sum(counts.values()),
    with_releases=scheme_label,
)
_TEMPLATES.globals.update(
    common=common,
    pictures=pictures,
    words=words,
    GUIDES=GUIDES,
    UNSAFE={status.name.lower() for status in UNSAFE},
)
