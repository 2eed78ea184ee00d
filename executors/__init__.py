"""Built-in executors. They register under the entry-point group `flowrt.executors`."""
