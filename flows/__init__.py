"""The shipped flows, which `flowrt init` copies."""
