"""A naive implementation of statuses and migration. It shares only the schemes with the audit."""

from collections import defaultdict
from typing import NamedTuple

import kvaudit
from kvaudit.core.scope import Scope
from tests.audit.caches import BLOCK, keys


class Fate(NamedTuple):
    status: str
    new_keys: set
    """The keys that the entry may be carried to, one for each spelling. Empty if it is dropped."""


def namespace(scope):
    lora_id, name, path, salt = (
        None if scope.get(field) == "" else scope.get(field)
        for field in ("lora_id", "lora_name", "lora_path", "salt")
    )
    return (name, path) if name and path else (name, lora_id), salt


def block(record, depth):
    end = (depth + 1) * BLOCK
    tokens = (record["tokens"] + record.get("output_tokens", []))[:end]
    media = {
        (item["id"], item["offset"], min(-(-(item["offset"] + item["length"]) // BLOCK), depth + 1))
        for item in record.get("mm", ())
        if item["offset"] < end
    }
    return namespace(record), tuple(tokens), frozenset(media)


class Claims:
    """What the records claim under the generations, of which the last is the new scheme."""

    def __init__(self, records, generations, lost=()):
        """`lost` are pairs of a logged record and the same record without its dropped fields."""
        self.blocks, self.new_blocks = defaultdict(set), defaultdict(set)
        self.ancestors, self.new_keys = defaultdict(set), defaultdict(set)
        self.on_root = defaultdict(set)
        self.lost = {key for _, left in lost for g in generations for key in keys(g, left)}
        for record, hashed in [*zip(records, records, strict=True), *lost]:
            new_chain = keys(generations[-1], hashed)
            for depth, key in enumerate(new_chain):
                self.new_blocks[key].add(block(record, depth))
            for scheme in generations:
                chain = keys(scheme, hashed)
                root = kvaudit.get_scheme(scheme).reuse_root(Scope.of(record))
                if root:
                    self.on_root[root].add(namespace(record))
                for depth, key in enumerate(chain):
                    self.blocks[key].add(block(record, depth))
                    self.ancestors[key] |= {root, *chain[:depth]}
                    self.new_keys[key].add(new_chain[depth])

    def shared(self):
        """The keys and partial-reuse roots that two blocks claim."""
        claimants = self.blocks | self.on_root
        return {key for key, them in claimants.items() if len(them) > 1}


def with_lost_fields(stored, log, generations):
    """Each record that matches a stored key only without some fields, and what is left of it."""

    def chains(record):
        return {key for scheme in generations for key in keys(scheme, record)}

    unexplained = set(stored).difference(*map(chains, log))
    for record in log:
        explained = set()
        for lost in ["lora"], ["salt"], ["lora", "salt"]:
            left = {name: value for name, value in record.items() if name[:4] not in lost}
            if chains(left) & unexplained - explained:
                explained |= chains(left)
                yield record, left


def store_fates(stored, damaged, log, generations):
    claims = Claims(log, generations, list(with_lost_fields(stored, log, generations)))
    shared = claims.shared()
    fates = {}
    for key in stored:
        if key in damaged:
            status = "damaged"
        elif not claims.blocks[key]:
            status = "unknown"
        elif key in shared:
            status = "shared"
        elif claims.ancestors[key] & (shared | damaged):
            status = "tainted"
        else:
            status = "sound"
        is_carried = status == "sound" and key not in claims.lost
        fates[key] = Fate(status, claims.new_keys[key] - shared if is_carried else set())
    return fates


def snapshot_fates(lines, written_under, log, generations):
    by_key = {line["key"]: line for line in lines}
    chains = {key: chain for key in by_key if (chain := _chain(by_key, key))}
    records = {
        key: {"tokens": [token for line in chain for token in line["tokens"]], **chain[-1]["scope"]}
        for key, chain in chains.items()
    }
    # A line whose chain is broken claims no key, but its namespace was on a root all the same.
    present = [{"tokens": [], **line["scope"]} for line in lines]
    claims = Claims([*log, *records.values(), *present], generations)
    damaged = {line["key"] for line in lines if _is_miskeyed(line, by_key, written_under)}
    records_writers = all("foreign" in line for line in lines)

    shared = claims.shared()
    for chain in chains.values():
        writer = namespace(chain[-1]["scope"])
        shared |= {line["key"] for line in chain if namespace(line["scope"]) != writer}

    def status(key):
        if key in damaged:
            return "damaged"
        if key not in chains:
            return "unknown"
        chain = chains[key]
        ancestors = {line["key"] for line in chain[:-1]}
        if records_writers:
            writers = {namespace(line["scope"]) for line in chain}
            is_foreign = len(writers) > 1 or any(line["foreign"] for line in chain)
            return "tainted" if is_foreign or ancestors & damaged else "sound"
        if key in shared:
            return "shared"
        return "tainted" if (ancestors | claims.ancestors[key]) & (shared | damaged) else "sound"

    claimants = claims.new_blocks if records_writers else claims.blocks
    fates, carried = {}, {None: None}
    for key in sorted(by_key, key=lambda key: len(chains.get(key, ()))):
        fates[key] = Fate(status(key), set())
        if fates[key].status == "sound":
            *_, new_parent, new_key = None, *keys(generations[-1], records[key])
            # An index must stay whole, so a line also needs its parent under the name it expects.
            has_parent = carried.get(by_key[key]["parent"], "dropped") == new_parent
            if len(claimants[new_key]) == 1 and has_parent:
                carried[key] = new_key
                fates[key].new_keys.add(new_key)
    return fates


def _chain(by_key, key):
    """The lines from a first block to this one, or None if one is missing."""
    chain = []
    while key is not None:
        if key not in by_key:
            return None
        chain.insert(0, by_key[key])
        key = by_key[key]["parent"]
    return chain


def _is_miskeyed(line, by_key, schemes):
    if line["parent"] is not None and line["parent"] not in by_key:
        return False  # the audit does not keep a missing parent's key; the line is unknown
    record = {"tokens": line["tokens"], **line["scope"]}
    return all(keys(scheme, record, parent=line["parent"]) != [line["key"]] for scheme in schemes)
