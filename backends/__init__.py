"""Lowers a quantized model to a `.pte`."""
