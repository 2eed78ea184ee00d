"""Files and records, as a stream of writes."""
