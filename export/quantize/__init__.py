"""The stages that take a float model, or one that is already solved, to the model that is checked."""
