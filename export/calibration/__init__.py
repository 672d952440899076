"""The text that weights are fitted to and that ranges are observed on."""
