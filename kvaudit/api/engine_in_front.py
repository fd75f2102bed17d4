"""`--engine`: which releases may have run in front of a store, and what a report says of them."""

from __future__ import annotations

from collections.abc import Iterator

from kvaudit.api.explanation import Explanation
from kvaudit.api.shortcomings import Remark
from kvaudit.audit.engine_pool import POOL_BLOCK_SIZE, pool_hasher
from kvaudit.audit.hashing import Hasher
from kvaudit.audit.labels import NOUNS
from kvaudit.audit.trials import Trial
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.schemes import get_scheme, lineage

NO_POOL = "none"

# Who meets whom does not depend on these, and every generation takes them.
_ANY_OPTIONS = "algo=sha256,seed=0"


def front_hasher(spec: str | None, store: Scheme, block_size: int) -> Hasher | None:
    """None if no prefix cache was in front of a store of that scheme."""
    generations = _generations(spec)
    return pool_hasher(generations, block_size) if store.behind and generations else None


def check_engine(spec: str | None) -> None:
    _generations(spec)


def _generations(spec: str | None) -> list[Scheme]:
    every = lineage(get_scheme(f"vllm-0.31:{_ANY_OPTIONS}"))
    if spec is None:
        return every
    label = spec.partition(":")[0].strip()
    if label.lower() == NO_POOL:
        return []
    if not label.startswith("vllm") or label == "vllm-example":
        raise InputError("--engine takes a release of vLLM, such as vllm@0.30, or none")
    try:
        return every[every.index(get_scheme(f"{label}:{_ANY_OPTIONS}")) :]
    except InputError as error:
        raise InputError(f"--engine: {error}") from None


def engine_remarks(explanation: Explanation, spec: str | None) -> Iterator[Remark]:
    pool = explanation.facts.blocks.pool
    if spec is not None and not explanation.old.behind:
        yield Remark("--engine has no effect here: it is for LMCache behind vLLM.", is_doubt=False)
    if pool is None:
        return
    if count := explanation.judgement.through_pool:
        text = (
            f"Entries that are tainted only through vLLM's own prefix cache: {count:,}. vLLM may "
            "have computed them from a block that another namespace had put there."
        )
        narrow = (
            " Every release of vLLM was assumed. To narrow this, pass the oldest that ran in front "
            "of this store, as in --engine vllm@0.31, or --engine none if its prefix cache was off."
        )
        yield Remark(text + narrow * (spec is None), is_doubt=False)
    if spec is None:
        return
    # The operator says that this release ran, so it hashed a field that the log lacks.
    oldest = _generations(spec)[0]
    for (scheme, field), refusal in pool.blocks.refusals.items():
        if scheme == oldest and field and Trial(scheme, POOL_BLOCK_SIZE).can_merge():
            yield Remark(
                f"{refusal.location} names an adapter and has no {field}. {scheme.name} keys its "
                f"prefix cache by the {NOUNS[field]}, so a collision there cannot be ruled out. "
                "Add that field to the log.",
                is_doubt=True,
            )
