"""Zero-copy tables, whose data files are the compacted objects of their stream."""
