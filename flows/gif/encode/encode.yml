!ImageEncoder
with:
  model: ${IMAGE_MODEL:-facebook/dinov2-small}
  # Left empty, it suits the model.
  size: ${IMAGE_SIZE:-}
