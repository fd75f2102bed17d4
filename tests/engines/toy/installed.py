"""The toy engine's program for `check --installed`."""

from kvaudit.engines.installed import find, loading, self_test


def setup(options):
    with loading("toyserve", "1.0 to 2.0") as release:
        self_test(block_keys, {"salt": "a"})
        return {"release": release, "reach": 0}


def block_keys(request, block_size):
    return list(
        find("page_keys", "toyserve")(2, request["tokens"], request.get("salt"), block_size)
    )
