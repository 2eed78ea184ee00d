"""Where the `flowrt` command starts."""

import os
import signal


def _leave(number: int, frame: object) -> None:
    """Before and after a command's work there is nothing to unwind."""
    os._exit(128 + number)


def main() -> None:
    signal.signal(signal.SIGINT, _leave)
    from flowrt import cli

    cli.main()


if __name__ == "__main__":
    main()
