"""Gathers what the HTML report draws. Only that report needs it, so it is made on request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kvaudit.api.survey import Survey
from kvaudit.audit.labels import Labels
from kvaudit.audit.pictures.holdings import fates, holdings
from kvaudit.audit.pictures.meetings import meetings
from kvaudit.audit.pictures.prefix_trees import prefix_trees
from kvaudit.core.entries import Codes
from kvaudit.core.findings import Finding
from kvaudit.core.pictures import Pictures


def pictures(
    found: Survey,
    action: Codes,
    by_scheme: Mapping[str, Sequence[Finding]],
    findings: Sequence[Finding],
    label: Labels,
) -> Pictures:
    """`by_scheme` are those of the findings that come from trying the old and the new scheme."""
    flows, met = fates(found.status, action), meetings(by_scheme, findings)
    if (known := found.explanation or found.presumed) is None:
        return Pictures(flows, (), *met)
    if found.explanation is None:
        return Pictures(flows, (), *met, *prefix_trees(known.facts, found.status, (), label))
    held = tuple(holdings(known.facts, known.judgement, action, label))
    trees = prefix_trees(known.facts, found.status, known.generations, label)
    return Pictures(flows, held, *met, *trees)
