"""Running a tree of tasks on threads, from the first leaf to the last.

Dask's threaded scheduler takes the leaves in an order of its own, which reading ahead cannot
foresee. It also hands every result through one thread, which many cores would wait for.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any


def run_in_order(
    graph: Mapping[Hashable, tuple[Any, ...]], roots: Sequence[Hashable], workers: int
) -> list[Any]:
    """A node is a function and the keys of its arguments. No node is an argument of two."""
    parents = {child: key for key, (_, *children) in graph.items() for child in children}
    results: dict[Hashable, Any] = {}
    lock = threading.Lock()

    def climb(key: Hashable) -> None:
        """Whoever finishes the last argument of a node goes on to that node."""
        arguments: list[Any] = []
        while True:
            result = graph[key][0](*arguments)
            with lock:
                results[key] = result
                siblings = graph[parents[key]][1:] if key in parents else None
                if siblings is None or not all(each in results for each in siblings):
                    return
                key, arguments = parents[key], [results.pop(each) for each in siblings]

    starts = [key for key, node in graph.items() if len(node) == 1]
    if workers == 1:  # In the caller's thread, and so on its CUDA stream.
        for key in starts:
            climb(key)
        return [results[key] for key in roots]
    pool = ThreadPoolExecutor(workers)
    try:
        leaves = [pool.submit(climb, key) for key in starts]
        finished, _ = wait(leaves, return_when=FIRST_EXCEPTION)
        for leaf in filter(finished.__contains__, leaves):
            leaf.result()
    finally:
        pool.shutdown(cancel_futures=True)  # No task is still writing once a failure is reported.
    return [results[key] for key in roots]
