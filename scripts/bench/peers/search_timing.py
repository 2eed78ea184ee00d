"""An in-process contestant takes turns: for each line `START END`, it times those queries."""

import json
import sys
import time


def take_turns(search, queries, build_seconds=None):
    print(json.dumps(build_seconds), flush=True)
    for line in sys.stdin:
        seconds, found = [], []
        for query in queries[slice(*map(int, line.split()))]:
            started = time.perf_counter()
            ids = search(query)
            seconds.append(time.perf_counter() - started)
            found.append([int(id) for id in ids])
        print(json.dumps([seconds, found]), flush=True)
