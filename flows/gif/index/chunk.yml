!ChunkIndexer {}
