"""Qualcomm's HTP, through QNN."""
