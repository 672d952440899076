"""llama.cpp, through a GGUF file."""
