"""Scores anything that `runtime` opens."""
