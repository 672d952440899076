"""What is shown before a bundle is called verified: its quality, its program and its tokenizer."""
