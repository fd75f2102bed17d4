"""All that kvaudit needs to know about `toyserve`."""

import json
import re
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256

from kvaudit.core.entries import Form
from kvaudit.core.records import Releases
from kvaudit.engines.row import Engine, Installed
from kvaudit.evidence.events.history import Block, event_scope
from kvaudit.evidence.events.reader import JsonReader
from kvaudit.schemes.chains import whole_blocks
from kvaudit.schemes.table import BuiltIn, Generation, string_field, utf8
from kvaudit.stores.layout import Layout


class ToyScheme(BuiltIn):
    fields = "salt"
    key_size = 32

    def __init__(self, setup, *, salted):
        super().__init__(setup)
        self._salted = salted

    def keys(self, request, block_size, parent=None):
        salt = string_field(request.scope, "salt", "Toy") if self._salted else None
        key = parent or sha256(utf8(salt or "")).digest()
        blocks = whole_blocks(request.tokens, block_size).tolist()
        return [key := sha256(key + utf8(",".join(map(str, each)))).digest() for each in blocks]


@dataclass(frozen=True)
class Page(Form):
    folders: str = ""

    def name(self, key):
        return f"{self.folders}page-{key.hex()}.toy"


class ToyLayout(Layout):
    title = "the toy store"
    engines = ("toy",)

    def parse(self, name):
        match = re.fullmatch(r"(.*/|)page-([0-9a-f]{64})\.toy", name)
        return match and (Page(32, folders=match[1]), bytes.fromhex(match[2]))


class ToyReader(JsonReader):
    first_field = b'"toy_page"'

    @staticmethod
    def is_event(payload):
        return ToyReader.first_field in payload

    def read(self, messages):
        pool = self._history.pool(0, None)
        for line, message in enumerate(messages, 1):
            event = json.loads(message.payload)
            key, parent = (event[n] and bytes.fromhex(event[n]) for n in ("toy_page", "after"))
            scope = event_scope(frozenset(), salt=event["salt"])
            self._history.check_width(line, [key])
            self._history.record(line, pool, Block(key, parent, event["tokens"], scope))
            pool.store(0, key)
            self.events += 1
        return replace(self._history.close({"toy": Releases()}), key_kind="storage")


def generation(number, summary, *, salted):
    build, release = partial(ToyScheme, salted=salted), f"{number}.0"
    return Generation(f"toy-{number}", build, summary, release, since=release, line="pages")


ENGINE = Engine(
    name="toy",
    title="Toy",
    newest_release="2.0",
    generations=(
        generation(1, "Tokens alone.", salted=False),
        generation(2, "The root hashes the salt.", salted=True),
    ),
    layouts=(ToyLayout(),),
    event_readers=(ToyReader,),
    installed=Installed("tests.engines.toy.installed"),
)
