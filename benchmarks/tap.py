"""Prints what the tap costs, by CPU clocks, so that other work on the machine does not count.

python -m benchmarks.tap [--server]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

import httpx

from tests.engines.vllm.tap import stand_in

SERVED = 40


def rows(count, length, salt):
    """`salt` makes a request's salt from its number."""
    random = Random(0)
    for number in range(count):
        tokens = random.choices(range(3, 70_000), k=length)
        yield {"tokens": tokens[:-16], "output_tokens": tokens[-16:], "salt": salt(number)}


def cost(folder, requests, pause):
    """For one request: seconds in the scheduler's thread, seconds in all threads, and bytes."""
    os.environ["KVAUDIT_TAP"] = str(folder)
    sys.modules.update(stand_in.modules())
    scheduler = stand_in.start()
    first, *rest = map(stand_in.request, requests)
    stand_in.serve(scheduler, first)
    own, start = [], time.process_time()
    for request in rest:
        before = time.thread_time()
        stand_in.serve(scheduler, request)
        own.append(time.thread_time() - before)
        time.sleep(pause)  # After a pause, the processor's caches are cold.
    scheduler.shutdown()
    whole = (time.process_time() - start) / len(rest)
    return median(own), whole, sum(f.stat().st_size for f in folder.iterdir()) / (len(rest) + 1)


def server_seconds(scratch, requests):
    """The CPU time of real vLLM 0.30, with the tap, for one request."""
    from tests.engines.real import servers
    from tests.engines.tiny_llama import MODEL, write_models

    write_models(scratch)
    servers.offer_plugin(scratch)
    with servers.vllm_serve("0.30.0", scratch, scratch, environment={"KVAUDIT_TAP": "real"}) as url:
        used = []
        for row in requests:
            body = {"model": MODEL, "prompt": row["tokens"], "cache_salt": row["salt"]}
            body |= {"max_tokens": len(row["output_tokens"]), "ignore_eos": True}
            answer = httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False)
            answer.raise_for_status()
            used.append(sum(sum(each.cpu_times()[:2]) for each in servers.server_processes(url)))
    if not any(scratch.glob("real/*.jsonl")):
        raise SystemExit("the server ran without the tap")
    return (used[-1] - used[4]) / (len(used) - 5)  # The first requests warm it up.


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tap", description=__doc__)
    parser.add_argument("--server", action="store_true", help="compare with real vLLM, on a CPU")
    server = parser.parse_args().server
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        print("| Request | Scheduler's thread | All threads | Bytes a block |")
        print("| --- | --- | --- | --- |")
        for what, length, salt, pause in (
            ("4,000 tokens, a known salt, back to back", 4000, lambda _: "one", 0),
            ("4,000 tokens, no salt", 4000, lambda _: None, 0.005),
            ("4,000 tokens, a known salt", 4000, lambda _: "one", 0.005),
            ("4,000 tokens, a new salt", 4000, str, 0.005),
            ("496 tokens, a known salt", 496, lambda _: "one", 0.005),
        ):
            own, whole, size = cost(scratch / what, rows(300, length, salt), pause)
            cells = what, f"{own * 1e6:.0f} µs", f"{whole * 1e3:.2f} ms"
            print("|", " | ".join(cells), f"| {size / (length // 16):.0f} |")
        if server:
            seconds = server_seconds(scratch, rows(SERVED, length, salt))
            print(f"\nvLLM spends {seconds * 1e3:.0f} ms on the last request.")
            print(f"The tap is {whole / seconds:.2%} of that.")


if __name__ == "__main__":
    main()
