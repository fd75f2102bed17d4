"""What each rule means and what to do about it: the text of `explain`, SARIF and docs/rules.md.

After a change, run: python -m kvaudit.report.rules > docs/rules.md
"""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import fill, indent

from kvaudit.core.findings import RULES

INCONCLUSIVE = "inconclusive"
"""A verdict, not a rule. SARIF can show an inconclusive run only as the result of some rule."""
TEXT_WIDTH = 79
INTRODUCTION = """\
<!-- From kvaudit/report/rules.py, by: python -m kvaudit.report.rules > docs/rules.md -->

# Rules

`scan` and `check` share these rules, and `kvaudit explain RULE` prints each. A finding is one \
cause, such as a pair of namespaces or a field, however many blocks it touches. One at or above \
`--fail-on` (default: medium) gives exit code 1.

In the Python examples, a block's key is `chain(parent, tokens)`, and the first block's parent is \
`root(request)`."""


@dataclass(frozen=True)
class Guide:
    summary: str
    meaning: str
    risk: str
    remedy: str
    before: str
    after: str
    language: str = "python"


_ROOT = """\
def root(request):
    values = {values}
    return sha256(json.dumps(values).encode()).digest()"""
_SOUND_ROOT = _ROOT.format(values='[request.get(f) for f in ("lora_name", "salt")]')

_CHAIN = """\
def chain(parent, tokens):
    return {key}"""
_SOUND_CHAIN = _CHAIN.format(key="sha256(parent + json.dumps(tokens).encode()).digest()")

GUIDES = {
    "namespace-collision": Guide(
        "Two namespaces get one key for the same tokens.",
        meaning="Requests whose adapter, salt, extra key or tags differ get the same key. The key "
        "leaves a field out, keeps only part of its value, or does not say which field a value is "
        "from and where it ends.",
        risk="Whoever comes second is served the first one's pages. If their adapters differ, the "
        "output is wrong. If only tenants differ, a quick hit tells one what the other has asked.",
        remedy="Hash every field in full, each with its name or a fixed place, and with its "
        "length. Keep absent apart from 0. A fixed hash does not clean a store: run "
        "`kvaudit migrate`, or empty it.",
        before=_ROOT.format(values='[request[f] for f in ("lora_name", "salt") if f in request]'),
        after=_SOUND_ROOT,
    ),
    "foreign-prefix": Guide(
        "A block was stored on top of another namespace's block.",
        meaning="The evidence shows a block whose parent belongs to another namespace, or a page "
        "that its writer marked foreign. A collision has happened.",
        risk="Every block computed from there on has a correct key and may have wrong contents. "
        "An upgrade that leaves those keys unchanged goes on serving them.",
        remedy="Stop every writer of the old release, and upgrade to one whose keys separate the "
        "two. Then run `kvaudit migrate`, which leaves the tainted entries behind, or empty the "
        "cache.",
        before="cp -r snapshot upgraded",
        after="kvaudit migrate snapshot --to trtllm-v2-scope --out upgraded",
        language="sh",
    ),
    "field-dropped": Guide(
        "A field that the request carried never reached the key.",
        meaning="The log shows a salt, an adapter, an extra key or tags, and a stored key matches "
        "only when that field is left out of the request. A gateway, a connector or one of the "
        "engine's routes lost the field before the hash.",
        risk="Requests that differ only in that field get each other's cache hits, however sound "
        "the hash is. An upgrade of the hash does not help.",
        remedy="Find the route of the requests that the finding lists, and block it or upgrade "
        "the component that loses the field. Then run `kvaudit migrate`, which leaves their "
        "entries behind, or empty the cache.",
        before='engine.generate(body["prompt"])',
        after='engine.generate(body["prompt"], cache_salt=body.get("cache_salt"))',
    ),
    "order-blind": Guide(
        "Reordering gives the same key.",
        meaning="The key stays the same when two fields swap their values, or when tokens, blocks "
        "or media change places. Sums, XORs, sets and sorted values all forget order.",
        risk="A request is served pages that were computed for another prompt or another adapter, "
        "so its output is wrong.",
        remedy="Feed the parts to one cryptographic hash in sequence. Tie each value to its field "
        "and each media input to its offset.",
        before=_CHAIN.format(key="sha256(parent + json.dumps(sorted(tokens)).encode()).digest()"),
        after=_SOUND_CHAIN,
    ),
    "content-blind": Guide(
        "Other tokens or other media give the same key.",
        meaning="Two prefixes that differ get one key. The key skips a position, cuts large token "
        "ids or long media ids short, runs tokens together, or leaves out the blocks before its "
        "own.",
        risk="A page depends on everything before it, so a hit gives wrong output. A tenant who "
        "can predict another's prompt can plant the page.",
        remedy="Hash the parent's key, every token at full width, and the whole id of each media "
        "input that the block overlaps. Empty a store whose keys were not chained: none of it can "
        "be attributed.",
        before=_CHAIN.format(
            key="sha256(parent + bytes(token % 256 for token in tokens)).digest()"
        ),
        after=_SOUND_CHAIN,
    ),
    "order-sensitive": Guide(
        "One block gets several keys, by an order that means nothing.",
        meaning="The key depends on the order in which a request spells its fields or tags, or on "
        "an id that an adapter got from the order of loading.",
        risk="Equal requests miss, and the cache holds one block several times. After a restart, "
        "a load-order id can belong to another adapter, which is then served the first's pages.",
        remedy="Hash fields in a fixed order, sort tags by name, and identify an adapter by its "
        "name and path.",
        before=_ROOT.format(values='[item for item in request.items() if item[0] != "tokens"]'),
        after=_SOUND_ROOT,
    ),
    "unstable-key": Guide(
        "Keys differ between processes.",
        meaning="One request gets other keys in a fresh process, or a block's key changes when "
        "the prompt goes on. The usual causes are a random root, Python's `hash()` of a string, "
        "and the order of a set.",
        risk="Replicas cannot share a store, and each restart leaves all of it unreachable. "
        "Nobody can recompute such keys, so the store cannot be audited or migrated.",
        remedy="Derive a key from the request's fields and the block's own prefix alone. For "
        "vLLM, choose a SHA-256 algorithm, and up to 0.28 give every replica one `PYTHONHASHSEED`.",
        before=_ROOT.format(values='[hash(str(request.get(f))) for f in ("lora_name", "salt")]'),
        after=_SOUND_ROOT,
    ),
    "weak-key": Guide(
        "Keys have under 128 bits, or a collision can be constructed.",
        meaning="The key is too short, or its hash is so simple that one edit to the prompt "
        "cancels another.",
        risk="Two prompts with one 64-bit key take about 2^32 tries to find, and with a linear "
        "hash no search at all. Such a pair is served one page.",
        remedy="Use a cryptographic hash such as SHA-256 or BLAKE3, and keep 128 bits or more at "
        "every link of the chain. A short hash that only routes requests and never names a page "
        "can be accepted with `--waive weak-key`.",
        before=_CHAIN.format(key="sha256(parent + json.dumps(tokens).encode()).digest()[:8]"),
        after=_SOUND_CHAIN,
    ),
    "key-drift": Guide(
        "Keys differ from the lock file.",
        meaning="Fixed requests no longer get the keys that the lock file records. The finding "
        "says which kinds of request are affected.",
        risk="After the release, those requests miss every stored page. Pages whose keys did not "
        "move stay reachable, whoever wrote them.",
        remedy="If the change is an accident, undo it. If it is meant, update the lock file in "
        "the same commit, and tell operators to migrate or empty their stores.",
        before="kvaudit check --hasher keys.py:block_keys --fields salt --lock keys.lock",
        after="kvaudit check --hasher keys.py:block_keys --fields salt --lock keys.lock \\\n"
        "  --update-lock",
        language="sh",
    ),
    "event-mismatch": Guide(
        "An event stream contradicts itself.",
        meaning="A store event has more or fewer tokens than its blocks hold, or one hash of a "
        "chained scheme is announced with two parents or two lists of tokens.",
        risk="A router that trusts these events sends requests to replicas that do not hold their "
        "prefix. If the engine really has two blocks under one hash, it can serve the wrong one.",
        remedy="Read the events that the finding lists. If several engines or models publish to "
        "one endpoint, record each to a file of its own. Otherwise report the events to the "
        "engine's maintainers.",
        before="cat model-a.msgpack model-b.msgpack > both.msgpack\nkvaudit scan both.msgpack",
        after="kvaudit scan model-a.msgpack\nkvaudit scan model-b.msgpack",
        language="sh",
    ),
    "damaged-entry": Guide(
        "An entry's bytes or recorded key are wrong.",
        meaning="An entry's bytes are missing, short or wrong, or its recorded key is not what "
        "its own record hashes to.",
        risk="An engine that loads the page fails or gives wrong output. Blocks that were "
        "computed on top of it cannot be trusted either.",
        remedy="Look for the cause: a full disk, a killed writer, or a copy taken during writes. "
        "Then restore a good copy, or run `kvaudit migrate`, which leaves behind the damaged "
        "entries and all that was built on them.",
        before="cp -r snapshot repaired",
        after="kvaudit migrate snapshot --to trtllm-v2-scope --out repaired",
        language="sh",
    ),
    "wrong-content": Guide(
        "The model computes other KV for a block than its page holds.",
        meaning="The key is right for the block, and `verify --model` computes other KV for it "
        "than rounding can explain. Another adapter, other weights, another RoPE setting or a "
        "foreign prefix produced the page, or it was overwritten.",
        risk="Each hit gives wrong output, and no key shows it.",
        remedy="Confirm that the model and adapters used for the comparison are those that are "
        "served. If they are, run `kvaudit migrate --model`, which leaves behind the page and all "
        "that was built on it. If weights change under one name, put their revision in the key.",
        before=_SOUND_ROOT,
        after=_ROOT.format(values='[request.get(f) for f in ("revision", "lora_name", "salt")]'),
    ),
    INCONCLUSIVE: Guide(
        "The run found nothing, and does not show that there is nothing to find.",
        meaning="This is a verdict, not a rule. A scan saw no entry, no scheme fits, or the "
        "evidence explains less than `--min-coverage` of the entries. Or the subject of a check "
        "gave too few keys to judge. The exit code is 3.",
        risk="Any fault can hide in the part that was not examined.",
        remedy="The report says what is missing. For a scan, add the requests with their output "
        "tokens, or name the scheme with `--from`. For a check, make the subject return a key for "
        "each full block of a plain request.",
        before="kvaudit scan store",
        after="kvaudit scan store --requests requests.jsonl",
        language="sh",
    ),
}


def index() -> str:
    lines = (
        _wrap(GUIDES[name].summary, f"{name:<21}{severity:<8}") for name, severity in RULES.items()
    )
    return "\n".join([*lines, "", "For the risk and the remedy: kvaudit explain RULE"])


def as_text(name: str) -> str:
    guide = GUIDES[name]
    title = f"{name} ({RULES[name]})" if name in RULES else name
    parts = [f"{title}\n{_wrap(guide.summary)}", _wrap(guide.meaning)]
    parts += (f"{heading}\n{_wrap(prose, '  ')}" for heading, prose in _advice(guide))
    parts += (f"{heading}\n{indent(code, '  ')}" for heading, code in _examples(guide))
    return "\n\n".join(parts)


def as_markdown(name: str) -> str:
    guide = GUIDES[name]
    parts = [guide.meaning]
    parts += (f"**{heading}.** {prose}" for heading, prose in _advice(guide))
    parts += (f"{head}:\n\n```{guide.language}\n{code}\n```" for head, code in _examples(guide))
    return "\n\n".join(parts)


def page() -> str:
    table = ["| Rule | Severity | Meaning |", "| --- | --- | --- |"]
    table += (
        f"| [`{name}`](#{name}) | {severity} | {GUIDES[name].summary} |"
        for name, severity in RULES.items()
    )
    sections = (f"## {name}\n\n{as_markdown(name)}" for name in GUIDES)
    return "\n\n".join([INTRODUCTION, "\n".join(table), *sections])


def _advice(guide: Guide) -> list[tuple[str, str]]:
    return [("Risk", guide.risk), ("Remedy", guide.remedy)]


def _examples(guide: Guide) -> list[tuple[str, str]]:
    return [("Before", guide.before), ("After", guide.after)]


def _wrap(text: str, margin: str = "") -> str:
    hanging = " " * len(margin)
    return fill(
        text, TEXT_WIDTH, initial_indent=margin, subsequent_indent=hanging, break_on_hyphens=False
    )


if __name__ == "__main__":
    print(page())
