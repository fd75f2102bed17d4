"""The ways in which people save a text, and arrange JSON records in it."""

import bz2
import codecs
import gzip
import json
import lzma

import zstandard

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
    "blank-lines": lambda text: ("\n \n" + text.replace("\n", "\n\t\n")).encode(),
    "utf-16le": lambda text: text.encode("utf-16le"),
    "utf-16be": lambda text: text.encode("utf-16be"),
    "powershell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16le"),
    "utf-16be-bom": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16be"),
    "utf-32le-bom": lambda text: codecs.BOM_UTF32_LE + text.encode("utf-32le"),
    "utf-32be-bom": lambda text: codecs.BOM_UTF32_BE + text.encode("utf-32be"),
    "gzip-utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstandard.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz-padded": lambda text: lzma.compress(text.encode()) + bytes(8),
}


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


ARRANGED = {
    "array": json.dumps,
    "indented-array": lambda records: json.dumps(records, indent=2),
    "array-a-line": lambda records: jsonl([records[:2], [], records[2:]]),
    "jq": lambda records: "".join(json.dumps(record, indent=2) + "\n" for record in records),
    "joined-with-boms": lambda records: "".join("\ufeff" + jsonl([record]) for record in records),
}
