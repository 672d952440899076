"""What checkpoints and bundles store about themselves, as typed records. None of this imports torch."""
