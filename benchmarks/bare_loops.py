"""Renames every object of a server with the client library alone: no audit, and no journal.

python bare_loops.py URL (same | least)

`same` sends the operations that kvaudit sends. `least` only lists and renames.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

BATCH = 1000
CONCURRENCY = 16


def batches(names):
    return (names[first : first + BATCH] for first in range(0, len(names), BATCH))


def in_redis(url, is_same):
    import redis

    client = redis.Redis.from_url(url)

    def for_each(command):
        for batch in batches(names):
            pipeline = client.pipeline(transaction=False)
            for name in batch:
                command(pipeline, name)
            pipeline.execute()

    names = list(set(client.scan_iter(count=BATCH)))
    if is_same:
        for_each(lambda pipeline, name: pipeline.strlen(name))
        for _ in range(2):  # for the journal, and again before the rename
            for_each(lambda pipeline, name: pipeline.getrange(name, -32, -1))
    for_each(lambda pipeline, name: pipeline.renamenx(name, name[:-64] + b"0@" + name[-64:]))
    if is_same:
        list(client.scan_iter(count=BATCH))


def in_s3(url, is_same):
    from obstore.store import S3Store

    store = S3Store.from_url(url, client_options={"allow_http": True})

    def copy(name):
        new_name = f"{name[:-64]}0@{name[-64:]}"
        if is_same:
            store.get(name, options={"range": {"suffix": 32}}).bytes()
            with suppress(FileNotFoundError):
                store.head(new_name)
        store.copy(name, new_name)

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        for batch in batches([each["path"] for each in store.list().collect()]):
            list(pool.map(copy, batch))
            store.delete(batch)
    if is_same:
        store.list().collect()


if __name__ == "__main__":
    url, operations = sys.argv[1:]
    (in_s3 if url.startswith("s3:") else in_redis)(url, operations == "same")
