pods:
  - {name: chunk_idx, uses: ChunkIndexer, shards: "${SHARDS:-2}"}
  - {name: doc_idx, uses: DocumentIndexer, needs: gateway}
  - {name: join, needs: [chunk_idx, doc_idx]}
