"""A workspace on disk: manifest, ledger and shards."""
