"""The SQL of transactions: their steps, and the offsets that they stage."""
