"""Everything that can run a model, behind one interface."""
