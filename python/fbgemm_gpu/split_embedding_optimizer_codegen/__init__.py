"""The parts of `split_embedding_optimizer_ops`."""
