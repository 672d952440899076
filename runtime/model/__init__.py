"""The one decoder, and its parts."""
