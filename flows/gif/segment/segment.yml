!FrameSegmenter
with:
  every_seconds: 0.25
  max_frames: 32
