"""vLLM's own event publisher. Runs in the engines' environment: see `launch.py`.

Arguments: its endpoint and its replay endpoint. Each line of input is a number of batches to
publish, and is answered with `sent` once they have left. Batch n stores the block with hash n.
"""

import sys
import time
from itertools import count

from vllm.distributed.kv_events import BlockStored, KVEventBatch, ZmqEventPublisher


def main(endpoint, replay_endpoint):
    publisher = ZmqEventPublisher(0, endpoint, replay_endpoint, topic="kv")
    numbers = count()
    for line in sys.stdin:
        for _ in range(int(line)):
            number = next(numbers)
            stored = BlockStored([number], None, [number] * 512, 512, None, "GPU", None)
            publisher.publish(KVEventBatch(time.time(), [stored]))
        publisher._event_queue.join()
        print("sent", flush=True)
    publisher.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
