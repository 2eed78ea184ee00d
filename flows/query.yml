!Flow
version: '1'
with:
  read_only: true
pods:
  # A query needs no segmenter: the encoder averages a long one over its windows.
  - name: encode
    uses: TextEncoder
    with:
      model: ${MODEL:-Xenova/all-MiniLM-L6-v2}
    replicas: auto
  - name: chunk_idx
    uses: ChunkIndexer
    # Left empty, the count comes from the workspace.
    shards: ${SHARDS:-}
    polling: all
  - name: ranker
    uses: Ranker
  - name: doc_idx
    uses: DocumentIndexer
