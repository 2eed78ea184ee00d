!Ranker
with:
  # The mean, over the frames of the query, of the best match that each has in a document.
  aggregate: mean_best
