"""MessagePack frames over ZeroMQ sockets."""
