"""What all `.pte` files have in common. Each backend has its own engine for them."""
