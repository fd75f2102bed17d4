"""What the engines' own connectors stored in servers, under `fixtures/captures/remote`."""

from base64 import b64decode

import pytest

from tests.captures import CAPTURES, read_lines, truth


class Capture:
    def __init__(self, name):
        self.folder, self.truth = CAPTURES / "remote" / name, truth(f"remote/{name}")
        lines = read_lines(self.folder / "objects.jsonl")
        self.objects = {line["name"]: b64decode(line["base64"]) for line in lines}
        migration = self.truth["migration"]
        self.new_names = migration["names"]
        self.migrated = {new: self.objects[old] for old, new in self.new_names.items()}
        self.migrated |= {name: self.objects[name] for name in self.truth["other_objects"]}
        self.log = ["--requests", self.folder / "requests.jsonl"]
        self.log += ["--engine", "none"] * ("lmcache" in name)
        self.evidence = [*self.log, "--from", migration["from"]]
        self.upgrade = [*self.evidence, "--to", migration["to"], "--trust-log"]
        self.migration = [*self.upgrade, *migration["options"], "--in-place"]

    def into(self, store):
        """Loads the objects, and returns their URL."""
        store.load(self.objects)
        return f"{store.url}/{self.truth['prefix']}".rstrip("/")

    def last_carried(self, ending=""):
        """A carried object that no other is built on."""
        names = (name for name in self.new_names if name.endswith(ending))
        return max(names, key=lambda name: self.truth["objects"][name]["block"])


PAIRS = Capture("redis-lmcache-0.3.15")
L2 = Capture("redis-lmcache-0.4.3-l2")
FLAT_L2 = Capture("s3-lmcache-0.4.6-l2")
VLLM = Capture("s3-vllm-0.30")
SGLANG = Capture("mooncake-sglang-0.5.19")


def on(*cases, names="store"):
    """Runs a test on these kinds of server. A case is a kind, or a kind and the other `names`."""
    marks = {"s3": pytest.mark.slow, "mooncake": pytest.mark.engines}
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    params = [pytest.param(*row, marks=marks.get(row[0], ())) for row in rows]
    return pytest.mark.parametrize(names, params, indirect=["store"])
