!DocumentIndexer {}
