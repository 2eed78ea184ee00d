"""Limits that the HTTP schema states too. Importing them loads no Arrow."""

MAX_SQL_CHARACTERS = 100_000
MAX_FACETS = 32
MAX_FACET_SIZE = 1000
