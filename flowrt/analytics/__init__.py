"""SQL and facets over the shards of a workspace. See docs/sql.md."""
