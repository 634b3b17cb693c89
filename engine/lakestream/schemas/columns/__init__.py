"""Column types, and the conversion of decoded values to Arrow, for every format."""
