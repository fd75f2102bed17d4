"""Reading many lines of an index at once gives what reading each line gives."""

import json
from random import Random

import pytest

from kvaudit.core.columns import NONE
from kvaudit.core.errors import InputError
from kvaudit.core.records import LOST
from kvaudit.stores.snapshot import Snapshot, write_snapshot

ODD = {
    "key": ['"AB00000000000000"', '"ab 00000000000000"', '"ab"', '"0000000000000001"', '"é"', "1"],
    "parent": ["null", '""', '"ffffffffffffffff"', '"0000000000000009"', '"00000000000000 1"'],
    "tokens": [
        *("[]", "7", "123", '"[1]"', "[[1],[2]]", "[-1]", "[1.0]", "[ 1 ]", "null", "[4294967295]"),
        *("[1,4294967295,2]", "[4294967296]", f"[{2**64}]", json.dumps([{"digest": "ab" * 32}])),
    ],
    "scope": ["null", "[]", '{"salt":"a:b"}', '{"salt":1,"salt":2}', '{"salt":[]}'],
    "foreign": ["null", "true", "1"],
    "page": ["null", "-1", str(2**70), '1,"page":2', '1,"page":1', '1,"note":{"a":1}'],
    "digest": ["null", '"ab"', '""', json.dumps("ab" * 16)],
    "mm": ["[]", '[{"id":"a","offset":0,"length":1}]', '[{"id":"a","offset":9,"length":1}]'],
}
CHANGES = [(name, text) for name, texts in ODD.items() for text in texts]


def spelled(number, changes):
    fields = {
        "key": f'"{number:016x}"',
        "parent": f'"{number - 1:016x}"' if number else "null",
        "tokens": f"[{number},5]",
        "scope": f'{{"salt":{number % 2}}}',
        "foreign": "false",
    } | changes
    return "{" + ",".join(f'"{name}":{text}' for name, text in fields.items()) + "}\n"


def one_by_one(snapshot):
    lines = list(snapshot.lines())
    keys = [line.key for line in lines]
    rows = {None: NONE} | {key: keys.index(key) for key in keys}
    return [
        (
            *(line.number, line.key, rows.get(line.parent, LOST), line.tokens),
            *(line.scope, line.foreign, line.media, line.digests),
        )
        for line in lines
    ]


def at_once(snapshot):
    found = snapshot.records()
    return [
        (
            *(found.line[row], found.keys[row].tobytes(), found.parent[row]),
            found.tokens[found.bounds[row] : found.bounds[row + 1]].tolist(),
            found.scopes[found.scope[row]],
            *(found.foreign[row], found.media.get(row, ()), found.digests.get(row, {})),
        )
        for row in range(len(found))
    ]


def outcome(read, folder):
    try:
        return read(Snapshot.open(folder))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("piece_bytes", [1, 1 << 20])
def test_odd_lines_give_the_same_records_and_errors(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr("kvaudit.stores.snapshot.index._PIECE_BYTES", piece_bytes)
    monkeypatch.setattr("kvaudit.files.text.CHUNK_BYTES", 256)
    folder, random = tmp_path / "snapshot", Random(0)
    write_snapshot(folder, None, [], scheme="untagged", block_size=2)
    for change in CHANGES:
        for odd in ({4: change}, {9: change}, {3: change, 5: random.choice(CHANGES)}):
            lines = [spelled(n, dict([odd[n]] if n in odd else [])) for n in range(10)]
            (folder / "index.jsonl").write_text("".join([*lines[:2], "\n", *lines[2:]]))
            assert outcome(at_once, folder) == outcome(one_by_one, folder), odd
