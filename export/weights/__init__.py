"""Solves a whole model's weights. `export.solvers` does so for one matrix."""
