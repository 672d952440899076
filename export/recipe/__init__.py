"""The options of an export: as users give them, and as each stage takes them."""
