"""A folder that goes when this process does, however it ends."""

import os
import subprocess
import tempfile

# It waits for its input to close, and a little longer for whoever still writes there. It is
# nobody's child, because Ray kills the children of an actor that ends.
_JANITOR = 'exec 3<&0; (read -r _ <&3; rm -rf "$0"; sleep 3; rm -rf "$0") &'


def scratch_folder(parent: str | None = None) -> str:
    folder = tempfile.mkdtemp(prefix="flowrt-ray-", dir=parent)
    # The writing end stays open for as long as this process lives.
    reading, _ = os.pipe()
    subprocess.run(
        ["sh", "-c", _JANITOR, folder],
        stdin=reading,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(reading)
    return folder
