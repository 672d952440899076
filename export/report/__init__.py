"""What an export shows of its result."""
