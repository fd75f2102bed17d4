"""Results made by hand, for the states and names that a real run seldom has."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

from kvaudit.core.findings import Example, Finding
from kvaudit.core.request import Location
from kvaudit.core.results import PROPERTIES, CheckResult, Exposure, ScanResult

AWKWARD = "a\x00\x1b[2J\r\n\udc80\ufffe]]></b>&\"'[bold]{0}[x](y) é漢#?%"

PAIR = ({"tokens": [0] * 64, "lora_id": 7}, {"salt": 7, "tokens": [0] * 64})
HIGH = Finding(
    "namespace-collision",
    "keys.py:block_keys",
    "An adapter id meets an equal salt.",
    fields=("lora_id", "salt"),
    example=Example(PAIR, 32, (1, 1), equal=True),
)
MEDIUM = Finding("weak-key", "keys.py:block_keys", "Keys have 64 bits.", fields=("tokens",))


def checked(*findings, **changes):
    table = {"tokens": {"hashed": "pass", "strong": "pass"}, "salt": {"hashed": "pass"}}
    result = CheckResult("keys.py:block_keys", Location("keys.py", 3), 16, table, 900, findings)
    return replace(result, **changes)


def scanned(*findings, **changes):
    entries = {"total": 1, "sound": 1, "shared": 0, "tainted": 0, "unknown": 0, "damaged": 0}
    actions = {"keep": 1, "rekey": 0, "invalidate": 0}
    result = ScanResult("scan", "store", "store", "a", "b", 16, entries, actions, findings, 1, 1)
    return replace(result, **changes)


def exposed(basis, minutes=(None, None), **changes):
    """`minutes` count from the start of 2026."""
    start = datetime(2026, 1, 1, tzinfo=timezone.utc)
    times = (None if each is None else start + timedelta(minutes=each) for each in minutes)
    parties = "salt #1", "adapter a", ("Red",), ("Acme",)
    return replace(Exposure(*parties, basis, 2, 32, *times, (Location("log", 4),)), **changes)


def awkward_results():
    """With an awkward name in every place that a user's files or code can fill."""
    place = Location(AWKWARD.replace("\x00", ""), 2)
    remarks = {"doubts": (AWKWARD,), "notes": (AWKWARD,)}
    pair = Example(({"tokens": [1], AWKWARD: AWKWARD}, {"tokens": [1]}), 1, (0, 0), equal=True)
    probed = Finding("order-blind", AWKWARD, AWKWARD, (place,), fields=(AWKWARD,), example=pair)
    found = Finding("foreign-prefix", AWKWARD, AWKWARD, (place,), (AWKWARD, AWKWARD))
    hit = exposed("observed", (0, 5), reader=AWKWARD, owner_tenants=(AWKWARD,), locations=(place,))
    return [
        scanned(found, target=place.file, exposures=(hit,), **remarks),
        checked(
            probed,
            subject=place.file,
            source=place,
            table={AWKWARD: dict.fromkeys(PROPERTIES, "pass")},
            waived=(probed,),
            stale_waivers=(AWKWARD,),
            untested=(AWKWARD,),
            equals=(AWKWARD,),
            **remarks,
        ),
    ]
