"""Turns an engine's logits into text."""
