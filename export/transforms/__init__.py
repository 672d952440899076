"""Rewrites of the float model that keep its logits and make it easier to quantize."""
