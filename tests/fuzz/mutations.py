"""Seeded damage: to bytes, and to the values of a document that stays well formed."""

import json

import msgpack

SALT = "hunter2-salt"

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 255, 2**20, 2**31, 2**32, 2**63, 2**64 - 1, -(2**63), 1.5),
    *("", " ", "\0", "7", "ff", "F" * 64, "../..", "/", "é\u202e[bold]\x1b[2J", "x" * 5000),
    *([], [[]], [None], [0], [-1, 2], [2**63] * 40, [[1, 2], [2, 3]], ["a", 1]),
    *({}, {"a": {}}, {"digest": "ab" * 32}, [{"id": "a", "offset": 0, "length": 1}]),
]
ODD_BYTES = [
    *(bytes([byte]) for byte in b'"{}[],:-.e0\\/@%\n\r\0\xff\x80\x90\xc1'),
    *(b"\xef\xbb\xbf", b"null", b"NaN", b"1e999", b"9" * 5000, b"\\ud800", b"[" * 2000),
    *(b"\xdd\xff\xff\xff\xff", b"\xc6\x7f\xff\xff\xff", b"\x91" * 2000),
]


def mutated_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 5])):
        at = random.randrange(len(data) + 1)
        end = at + random.choice([1, 1, 2, 8, 200])
        match random.randrange(7):
            case 0:
                data[at : at + 1] = random.choice(ODD_BYTES)
            case 1:
                data[at:at] = random.choice(ODD_BYTES)
            case 2:
                del data[at:end]
            case 3:
                data[random.randrange(len(data) + 1) : 0] = data[at:end]
            case 4:
                del data[at:]
            case _:
                data[at : at + 1] = bytes(b ^ 1 << random.randrange(8) for b in data[at : at + 1])
    return bytes(data)


def mutated_value(value, random, odd=ODD_VALUES):
    """One node replaced, dropped, or given its neighbour's value. Each level is as likely."""
    if not (isinstance(value, list | dict) and value):
        return random.choice(odd)
    copy = value.copy()
    places = list(copy) if isinstance(copy, dict) else range(len(copy))
    place = random.choice(places)
    match random.randrange(10):
        case 0:
            del copy[place]
        case 1:
            copy[place] = value[random.choice(places)]
        case 2:
            copy[place] = random.choice(odd)
        case _:
            copy[place] = mutated_value(value[place], random, odd)
    return copy


def json_document(data, random):
    return json.dumps(mutated_value(json.loads(data), random)).encode()


def json_lines(data, random):
    records = mutated_value([json.loads(line) for line in data.splitlines()], random)
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def msgpack_values(data, random):
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    odd = [*ODD_VALUES, b"", b"\0" * 8, b"\xff" * 32, b"\x01" * 33, msgpack.ExtType(1, b"a")]
    return b"".join(map(msgpack.packb, mutated_value(list(unpacker), random, odd)))


def safetensors_header(data, random):
    end = 8 + int.from_bytes(data[:8], "little")
    if random.randrange(3) == 0:
        return mutated_bytes(data[:end], random) + data[end:]
    header = json_document(data[8:end], random)
    return len(header).to_bytes(8, "little") + header + data[end:]
