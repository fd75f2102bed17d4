"""LMCache 0.5.6 reads what 0.4.3 stored in Redis, once it is migrated."""

import json

import pytest

from tests.captures import read_lines
from tests.engines.real.launch import run_python
from tests.remote.captures import L2


@pytest.mark.engines
def test_the_new_release_hits_every_carried_chunk_and_no_other_namespaces(kvaudit, store):
    def loaded():
        reader = "-m", "tests.remote.lmcache_reader", str(store.port), L2.folder
        return json.loads(run_python("lmcache", "0.5.6", *reader).splitlines()[-1])

    url, requests = L2.into(store), read_lines(L2.folder / "requests.jsonl")
    assert not any(loaded())
    assert kvaudit("migrate", url, *L2.migration).code == 0

    served = loaded()
    assert {chunk for each in served for chunk in each} == {d.hex() for d in L2.migrated.values()}
    writers = {L2.objects[name].hex(): it["request"] for name, it in L2.truth["objects"].items()}
    namespaces = [(request["salt"], request["lora_name"]) for request in requests]
    for namespace, chunks in zip(namespaces, served, strict=True):
        assert {namespaces[writers[chunk]] for chunk in chunks} <= {namespace}
