!Flow
version: '1'
with:
  prefetch: 64
pods:
  - name: chunk_seg
    uses: TextSegmenter
    with:
      model: ${MODEL:-sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
    replicas: auto
  - name: encode
    uses: TextEncoder
    with:
      model: ${MODEL:-sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
    replicas: auto
  - name: chunk_idx
    uses: ChunkIndexer
    with:
      # No stemming and no stop words, since those belong to one language.
      language: none
    shards: ${SHARDS:-2}
  - name: doc_idx
    uses: DocumentIndexer
    needs: gateway
  - name: join_all
    uses: _merge
    needs: [doc_idx, chunk_idx]
