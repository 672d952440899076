"""Runs QNN programs on the HTP emulator."""
