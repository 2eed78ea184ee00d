"""`flowrt index`, timed from when its workers are ready. Usage: FLOW INPUT TARGET [RAY]"""

import json
import sys
import time

from flowrt import Flow

path, source, target, *ray = sys.argv[1:]
with Flow.load(path, target, ray=ray[0] if ray else None) as flow:
    started = time.perf_counter()
    flow.sync([source])
    print(json.dumps({"seconds": time.perf_counter() - started}))
