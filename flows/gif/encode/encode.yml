!ImageEncoder
with:
  model: ${IMAGE_MODEL:-facebook/dinov2-small}
