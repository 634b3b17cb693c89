"""The SQL of the journal: which rows have changed, and how far the bucket has them."""
