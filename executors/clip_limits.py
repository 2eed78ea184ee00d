"""How much decoding one file may ask for. A few bytes can declare gigabytes of pixels."""

MAX_PIXELS = 120_000_000
# An animation's frames build on each other, so all are decoded, however few are kept.
MAX_ANIMATION_FRAMES = 50_000
MAX_ANIMATION_PIXELS = 4_000_000_000
MAX_VIDEO_PIXELS = 8192 * 4352
MAX_VIDEO_FRAMES = 10_000_000


def check_size(width: int, height: int, limit: int = MAX_PIXELS) -> None:
    if not width or not height:
        raise ValueError(f"it is {width} by {height} pixels")
    if width * height > limit:
        raise ValueError(
            f"it is {width:,} by {height:,} pixels, and the limit is {limit // 10**6} million"
        )


def check_work(frames: int, pixels: int) -> None:
    if frames > MAX_ANIMATION_FRAMES or pixels > MAX_ANIMATION_PIXELS:
        raise ValueError(
            f"an animation may have {MAX_ANIMATION_FRAMES:,} frames and "
            f"{MAX_ANIMATION_PIXELS // 10**9} billion pixels in all; convert it to a video"
        )
