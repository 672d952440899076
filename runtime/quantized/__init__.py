"""How a weight and an activation are held once they are quantized."""
