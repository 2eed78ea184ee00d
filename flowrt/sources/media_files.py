"""Whether a file that a document names may be handed out as its image or video."""

import mimetypes
import os

# FFmpeg would also take a playlist, or any text.
_VIDEO_ONLY = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,ogg", "protocol_whitelist": "none"}


def is_media(path: str) -> bool:
    """By its real name, or else by its content.

    A document's `mime_type` proves nothing: its `uri` may have been copied from a stranger's input,
    or its file replaced by a link to a secret.
    """
    if (mimetypes.guess_type(os.path.realpath(path))[0] or "").startswith(("image/", "video/")):
        return True
    import av
    import PIL.Image

    with open(path, "rb") as file:
        try:
            PIL.Image.open(file)
        except (OSError, PIL.Image.DecompressionBombError):
            file.seek(0)
            try:
                av.open(file, "r", options=_VIDEO_ONLY).close()
            except av.FFmpegError:
                return False
    return True
