"""Run a model one block at a time, whatever its architecture."""
