"""Tools around the table-batched embedding modules."""
