"""The manual, shipped so that a first run has something to index."""
