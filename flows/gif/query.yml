!Flow
version: '1'
with:
  read_only: true
pods:
  - name: chunk_seg
    uses: segment/segment.yml
    with:
      # Each frame of a query is encoded and searched while the user waits.
      max_frames: 8
  - name: encode
    uses: encode/encode.yml
    replicas: auto
  - name: chunk_idx
    uses: index/chunk.yml
    polling: all
  - name: ranker
    uses: index/rank.yml
  - name: doc_idx
    uses: index/doc.yml
