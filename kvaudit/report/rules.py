"""What each rule means and what to do about it: the text of `explain`, HTML and SARIF."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import fill, indent

from kvaudit.core.findings import RULES

INCONCLUSIVE = "inconclusive"
"""A verdict, not a rule. SARIF can show an inconclusive run only as the result of some rule."""
TEXT_WIDTH = 79


@dataclass(frozen=True)
class Guide:
    summary: str
    meaning: str
    risk: str
    remedy: str
    """What the operator of a cache can do."""
    before: str
    after: str
    fix: str | None = None
    """What an engine's authors can do. If it is set, `before` and `after` illustrate it."""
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
        "Two tenants or adapters get the same key for the same tokens.",
        meaning="Requests with a different adapter, salt, extra key or tags get the same key. The "
        "hash leaves out a field, uses only part of its value, or does not mark which field a "
        "value comes from and where it ends.",
        risk="The second request is served the first one's pages. If their adapters differ, the "
        "output is wrong. If only their tenants differ, a fast cache hit tells one tenant what "
        "the other has asked.",
        remedy="Move to a release that gives them separate keys; `kvaudit scan --to SCHEME` shows "
        "whether it does. If none does, rename the adapter or change the salt, extra key or "
        "tags, as the finding says. Neither step removes the pages that are already stored: run "
        "`kvaudit migrate`, or empty the cache.",
        fix="Hash the whole value of every field, with its length and with its name or a fixed "
        "position. An absent field must not hash like 0.",
        before=_ROOT.format(values='[request[f] for f in ("lora_name", "salt") if f in request]'),
        after=_SOUND_ROOT,
    ),
    "foreign-prefix": Guide(
        "A block was stored on top of another namespace's block.",
        meaning="The evidence shows a block whose parent belongs to another tenant or adapter, or "
        "a page that its writer marked as foreign. So a collision has already happened.",
        risk="Every later block of that prompt has a correct key, but may have wrong contents. If "
        "an upgrade leaves those keys unchanged, the new release keeps serving them.",
        remedy="Stop every engine of the old release, and move to a release that gives the two "
        "namespaces separate keys. Do not copy the cache as it is: run `kvaudit migrate`, which "
        "leaves the tainted entries behind, or empty the cache.",
        before="cp -r snapshot upgraded",
        after="kvaudit migrate snapshot --to trtllm-v2-scope --out upgraded",
        language="sh",
    ),
    "field-dropped": Guide(
        "A field of the request was lost before the key was computed.",
        meaning="The log shows a salt, an adapter, an extra key or tags, but a stored key matches "
        "only when that field is left out of the request. A gateway, a connector or one of the "
        "engine's routes lost the field before the hash. From `check --server`: a request hit "
        "the cache of one with another salt, adapter or API key.",
        risk="Requests that differ only in that field get each other's cache hits, however good "
        "the hash is. A new hash does not help.",
        remedy="Find the route that loses the field; `kvaudit check --server` names it. Block that "
        "route, or upgrade the component that loses the field. Then empty the cache, or run "
        "`kvaudit migrate`, which leaves those entries behind.",
        fix="Pass the field on to the engine on every route.",
        before='engine.generate(body["prompt"])',
        after='engine.generate(body["prompt"], cache_salt=body.get("cache_salt"))',
    ),
    "order-blind": Guide(
        "The same values in another order give the same key.",
        meaning="The key stays the same when two fields swap their values, or when tokens, blocks "
        "or media change places. Sums, XORs, sets and sorted values all lose the order.",
        risk="A request is served pages that were computed for another prompt or another adapter, "
        "so its output is wrong.",
        remedy="Move to a release without this fault; `kvaudit check SCHEME` tests one. Until "
        "then, if two fields swap their values, never use one value in both, such as 7 for an "
        "adapter id and for a salt. Then run `kvaudit migrate`, or empty the cache.",
        fix="Feed the parts to one cryptographic hash, in order. Hash each value with its field, "
        "and each media input with its offset.",
        before=_CHAIN.format(key="sha256(parent + json.dumps(sorted(tokens)).encode()).digest()"),
        after=_SOUND_CHAIN,
    ),
    "content-blind": Guide(
        "Different tokens or media give the same key.",
        meaning="Two different prefixes get the same key. The hash skips a position, truncates "
        "large token ids or long media ids, joins tokens without a boundary, or leaves out the "
        "earlier blocks. Or, under `--digest`, two media inputs get the same id.",
        risk="A page depends on every token before it, so such a cache hit gives wrong output. A "
        "tenant who can predict another's prompt can plant a wrong page for it.",
        remedy="Move to a release or a connector without this fault; `kvaudit check SCHEME` tests "
        "one. Then run `kvaudit migrate`. If the old keys left out the earlier blocks, empty the "
        "cache instead: nobody can tell which prompt its pages belong to.",
        fix="Hash the parent's key, every token at full width, and the whole id of each media "
        "input that the block overlaps. In that id, hash each array's shape and dtype, and the "
        "length of each list and item.",
        before=_CHAIN.format(
            key="sha256(parent + bytes(token % 256 for token in tokens)).digest()"
        ),
        after=_SOUND_CHAIN,
    ),
    "order-sensitive": Guide(
        "Equal requests get different keys when their fields or adapters come in another order.",
        meaning="The key depends on the order of a request's fields or tags, or on an adapter's "
        "id, which depends on the order in which the engine loaded its adapters.",
        risk="Equal requests miss the cache, which then holds the same block several times. After "
        "a restart, an id can belong to another adapter, which is then served the first "
        "adapter's pages.",
        remedy="Move to a release without this fault; `kvaudit scan --to SCHEME` tests one. "
        "Until then, have clients send fields and tags in one fixed order, and load "
        "adapters in the same order on every replica and after every restart.",
        fix="Hash fields in a fixed order, sort tags by name, and identify an adapter by its name "
        "and path.",
        before=_ROOT.format(values='[item for item in request.items() if item[0] != "tokens"]'),
        after=_SOUND_ROOT,
    ),
    "unstable-key": Guide(
        "Keys differ between processes.",
        meaning="The same request gets other keys in a new process, or a block's key changes when "
        "the prompt gets longer. The usual causes are a random root hash, Python's `hash()` of a "
        "string, and the order of a set.",
        risk="Replicas cannot share a store, and after a restart no stored page is found again. "
        "kvaudit cannot recompute such keys, so it cannot audit or migrate the store.",
        remedy="Set the same `PYTHONHASHSEED` on every replica. From vLLM 0.29 on, "
        "`--prefix-caching-hash-algo sha256` is enough. Delete the pages that were stored before.",
        fix="Compute a key only from the request's fields and the block's own prefix.",
        before=_ROOT.format(values='[hash(str(request.get(f))) for f in ("lora_name", "salt")]'),
        after=_SOUND_ROOT,
    ),
    "weak-key": Guide(
        "Keys have fewer than 128 bits, or a collision can be constructed.",
        meaning="The key is too short, or its hash is so simple that one change to the prompt "
        "or to a field can cancel another.",
        risk="Finding two prompts with the same 64-bit key takes about 2^32 tries, and with a "
        "linear hash it takes no search at all. Both prompts are then served the same page.",
        remedy="Move to a release or a hash setting that keeps the whole of a SHA-256 or BLAKE3 "
        "hash; `kvaudit schemes` lists the settings. If there is none, give tenants who do not "
        "trust each other separate caches.",
        fix="Use a cryptographic hash such as SHA-256 or BLAKE3, and keep at least 128 bits for "
        "every block. If a short hash only routes requests and never names a page, accept it "
        "with `--waive weak-key`.",
        before=_CHAIN.format(key="sha256(parent + json.dumps(tokens).encode()).digest()[:8]"),
        after=_SOUND_CHAIN,
    ),
    "key-drift": Guide(
        "Keys differ from the lock file.",
        meaning="The lock file records the keys of some fixed requests, and those requests now "
        "get other keys or other stored names. The finding says which kinds of request are "
        "affected.",
        risk="After the release, those requests miss every stored page. Pages whose keys did not "
        "change are still served, whoever wrote them.",
        remedy="Before you start the new release on an existing store, run `kvaudit migrate`, or "
        "empty the store.",
        fix="If the change is an accident, undo it. If it is intended, update the lock file in "
        "the same commit, and tell operators to migrate or empty their stores.",
        before="kvaudit check --hasher keys.py:block_keys --fields salt --lock keys.lock",
        after="kvaudit check --hasher keys.py:block_keys --fields salt --lock keys.lock \\\n"
        "  --update-lock",
        language="sh",
    ),
    "event-mismatch": Guide(
        "An event stream contradicts itself.",
        meaning="A store event has more or fewer tokens than its blocks hold, or the stream gives "
        "one block hash two parents or two lists of tokens.",
        risk="A router that trusts these events sends requests to replicas that do not hold their "
        "prefix. If the engine really has two blocks under one hash, it can serve the wrong one.",
        remedy="If several engines or models publish to one endpoint, record each to its own "
        "file and scan the files separately. Otherwise, report the events that the finding lists "
        "to the engine's maintainers.",
        before="cat model-a.msgpack model-b.msgpack > both.msgpack\nkvaudit scan both.msgpack",
        after="kvaudit scan model-a.msgpack\nkvaudit scan model-b.msgpack",
        language="sh",
    ),
    "damaged-entry": Guide(
        "An entry's bytes or recorded key are wrong.",
        meaning="An entry's bytes are missing, short or wrong, or its recorded key does not match "
        "the tokens and fields that are recorded with it.",
        risk="An engine that loads the page fails or gives wrong output. Blocks that were "
        "computed on top of it cannot be trusted either.",
        remedy="Look for the cause: a full disk, a killed writer, or a copy taken during writes. "
        "Then restore a good copy, or run `kvaudit migrate`, which leaves behind the damaged "
        "entries and the entries built on them.",
        before="cp -r snapshot repaired",
        after="kvaudit migrate snapshot --to trtllm-v2-scope --out repaired",
        language="sh",
    ),
    "wrong-content": Guide(
        "A page does not hold what the model computes for its block.",
        meaning="The key is right, but the page differs from what `verify --model` computes, by "
        "more than rounding can explain. The page came from another adapter, other weights, "
        "another RoPE setting or another namespace's prefix, or it was overwritten.",
        risk="Every cache hit on the page gives wrong output, and the keys do not show it.",
        remedy="Confirm that `--model` and `--adapter-path` name the weights that you serve. If "
        "they do, run `kvaudit migrate --model`, which leaves behind the page and the entries "
        "built on it. Whenever an adapter's or a model's weights change, give it a new name.",
        fix="If weights can change under one name, put their revision in the key.",
        before=_SOUND_ROOT,
        after=_ROOT.format(values='[request.get(f) for f in ("revision", "lora_name", "salt")]'),
    ),
    INCONCLUSIVE: Guide(
        "The run found no fault, but it had too little evidence to rule one out.",
        meaning="This is a verdict, not a rule, and its exit code is 3. A scan found no entry, no "
        "scheme matches the stored keys, or the evidence explains fewer entries than "
        "`--min-coverage` asks for. Or a checked key function returned too few keys to judge.",
        risk="The part that kvaudit could not examine may have any fault.",
        remedy="The report says what is missing. For a scan, pass the request log with its output "
        "tokens, or name the scheme with `--from`. For a check, make the function return a key "
        "for each full block of a request that has only tokens.",
        before="kvaudit scan store",
        after="kvaudit scan store --requests requests.jsonl",
        language="sh",
    ),
    # SARIF refers to a rule by its place here, so new rules go at the end.
    "scope-mismatch": Guide(
        "Two components disagree on which requests are equal, or only one refuses a value.",
        meaning="`check --against` asked two key functions the same requests, such as an engine's "
        "and its router's or connector's. One gives two requests the same key and the other does "
        "not, or one refuses a value that the other takes. The finding names the field.",
        risk="A connector that joins what the engine separates serves one tenant's or adapter's "
        "pages to another. A router that does so picks a worker that does not hold the prefix. "
        "The opposite costs cache hits, and a refused value fails a request that the other "
        "component has accepted.",
        remedy="Move to releases that agree on the field. Until then, have the gateway refuse the "
        "values that they disagree on. If the field never varies in your deployment, accept the "
        "finding with `--waive scope-mismatch:FIELD`.",
        fix="Hash the same fields in both components, and give both the same limits on a value.",
        before=_ROOT.format(values='[request.get("lora_name")]'),
        after=_SOUND_ROOT,
    ),
    "missing-scope": Guide(
        "A request lacks a field that `--require` names.",
        meaning="Every request must have this field, and these have none, or an empty one. No "
        "hash can separate them: to the engine, all requests without a salt come from one tenant.",
        risk="Their senders share cached pages. Without a salt, a fast cache hit tells one sender "
        "what another has asked.",
        remedy="Find the client or the gateway route that sent these lines, and have the gateway "
        "set the field on every request. Then empty the cache, or remove their pages with "
        "`kvaudit invalidate --prompts`.",
        before="forward(body)",
        after='body["cache_salt"] = tenant.secret\nforward(body)',
    ),
}


def index() -> str:
    lines = (
        _wrap(GUIDES[name].summary, f"{name:<21}{severity:<8}") for name, severity in RULES.items()
    )
    return "\n".join([*lines, "", "For the risk and what to do: kvaudit explain RULE"])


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


def _advice(guide: Guide) -> list[tuple[str, str]]:
    fix = [("If you write the engine or the key function", guide.fix)] if guide.fix else []
    return [("Risk", guide.risk), ("What to do", guide.remedy), *fix]


def _examples(guide: Guide) -> list[tuple[str, str]]:
    return [("Before", guide.before), ("After", guide.after)]


def _wrap(text: str, margin: str = "") -> str:
    hanging = " " * len(margin)
    return fill(
        text, TEXT_WIDTH, initial_indent=margin, subsequent_indent=hanging, break_on_hyphens=False
    )
