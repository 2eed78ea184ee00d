"""Running on Ray. Only `actors`, `hosts` and `launcher` import it when they are imported."""
