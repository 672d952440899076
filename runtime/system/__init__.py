"""Errors, files, processes, ranks and progress. Nothing here knows of a model."""
