!Flow
pods:
  - uses: overhead_pod.py:Read
  - uses: overhead_pod.py:Read
  - uses: overhead_pod.py:Read
