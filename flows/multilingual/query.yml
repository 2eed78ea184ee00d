!Flow
version: '1'
with:
  read_only: true
pods:
  - name: chunk_seg
    uses: TextSegmenter
    with:
      model: ${MODEL:-sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
  - name: encode
    uses: TextEncoder
    with:
      model: ${MODEL:-sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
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
