# For a `uses_after`. It needs no process: the tail merges the matches of every shard, those of
# each frame included, and keeps the best.
jtype: _merge
