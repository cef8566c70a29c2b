"""The table-batched embedding modules. Their public names are in `split_table_batched_embeddings_ops_training`."""
