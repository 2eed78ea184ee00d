"""Calling remote services within their limits."""
