"""The gateway loop, the worker loop and the processes that they run in."""
