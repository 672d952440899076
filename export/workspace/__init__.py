"""Where an export keeps its steps, and how its result is put in place."""
