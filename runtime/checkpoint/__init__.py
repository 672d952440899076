"""Reads and writes model weights."""
