"""Runs a checkpoint in PyTorch: eager, packed, compiled or split over ranks."""
