"""Reads users' data files, for scoring and for calibration."""
