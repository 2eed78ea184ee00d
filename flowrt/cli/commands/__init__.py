"""Every command that a module here defines is part of `flowrt`."""
