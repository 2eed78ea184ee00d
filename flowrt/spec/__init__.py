"""YAML in, a validated and frozen FlowSpec out."""
