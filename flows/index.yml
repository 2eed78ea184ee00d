!Flow
version: '1'
with:
  prefetch: 64
inputs:
  # Read only when `flowrt index` is given no input. Put your own folders here.
  manual: flowrt://manual
pods:
  - name: chunk_seg
    uses: TextSegmenter
    with:
      model: ${MODEL:-Xenova/all-MiniLM-L6-v2}
    replicas: auto
  - name: encode
    uses: TextEncoder
    with:
      model: ${MODEL:-Xenova/all-MiniLM-L6-v2}
    replicas: auto
  - name: chunk_idx
    uses: ChunkIndexer
    shards: ${SHARDS:-2}
  - name: doc_idx
    uses: DocumentIndexer
    needs: gateway
  - name: join_all
    uses: _merge
    needs: [doc_idx, chunk_idx]
