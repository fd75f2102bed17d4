"""The folder names of vLLM's example connector: the MD5 of a whole prefix."""

from __future__ import annotations

from hashlib import md5
from operator import attrgetter

from kvaudit.core.request import Request
from kvaudit.schemes.table import BuiltIn, utf8
from kvaudit.schemes.text import whole_blocks


class ExampleConnector(BuiltIn):
    """One key for each prefix of whole blocks, though the engine stores only a prompt's longest."""

    fields = "lora_name,lora_path,lora_id:int,salt,mm"
    key_size = 16
    resumable = False
    last_only = True

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        if parent is not None:
            raise ValueError(f"{self.name} cannot go on from a parent's hash")
        if request.digests:
            raise ValueError("vLLM has no digest tokens; it takes media as mm")
        if request.tokens.max(initial=0) >= 2**63:
            raise ValueError("vLLM's example connector takes only tokens below 2^63")
        # Every media id of the request is hashed, even of an input that lies past the prefix.
        media = utf8("-".join(item.id for item in sorted(request.media, key=attrgetter("offset"))))
        prefix, keys = md5(usedforsecurity=False), []
        for block in whole_blocks(request.tokens.astype("<u8"), block_size):
            prefix.update(block.data)
            whole = prefix.copy()
            whole.update(media)
            keys.append(whole.digest())
        return keys
