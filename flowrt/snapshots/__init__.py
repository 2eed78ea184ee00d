"""Snapshots of a workspace, and new workspaces made from them. See docs/snapshots.md."""
