!Flow
version: '1'
with:
  # Files are small until they are cut into frames, so requests are kept short.
  request_size: 10
  prefetch: 8
pods:
  - name: chunk_seg
    uses: segment/segment.yml
    replicas: auto
  - name: encode
    uses: encode/encode.yml
    replicas: auto
  - name: chunk_idx
    uses: index/chunk.yml
    shards: ${SHARDS:-2}
  - name: doc_idx
    uses: index/doc.yml
    needs: gateway
  - name: join_all
    uses: _merge
    needs: [doc_idx, chunk_idx]
