"""Runs and opens QNN programs on this machine, with Qualcomm's x86 libraries."""
