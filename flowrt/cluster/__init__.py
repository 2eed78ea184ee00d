"""Running on Ray. Only `nodes` and `placing` may be imported before `nodes.connect`."""
