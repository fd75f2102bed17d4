"""A made-up inference engine. Release 1 leaves the salt out of its keys, and release 2 adds it."""

import hashlib
import json


def page_keys(release, tokens, salt, page_size):
    key = hashlib.sha256(salt.encode() if salt and release >= 2 else b"").hexdigest()
    for end in range(page_size, len(tokens) + 1, page_size):
        text = ",".join(map(str, tokens[end - page_size : end]))
        key = hashlib.sha256(bytes.fromhex(key) + text.encode()).hexdigest()
        yield key


def serve(release, requests, page_size, folder):
    """Stores each page that is missing, and returns an event for each."""
    folder.mkdir()
    events = []
    for request in requests:
        tokens, salt, parent = request["tokens"], request.get("salt"), None
        for index, key in enumerate(page_keys(release, tokens, salt, page_size)):
            page = tokens[index * page_size :][:page_size]
            if not (folder / f"page-{key}.toy").exists():
                (folder / f"page-{key}.toy").write_text(f"{salt}{page}".ljust(64))
                events.append({"toy_page": key, "after": parent, "tokens": page, "salt": salt})
            parent = key
    return "".join(json.dumps(event) + "\n" for event in events)
