"""A graph as plain data, and how one is built from a trace of the decoder. Every backend starts from this."""
