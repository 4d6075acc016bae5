"""Writing a run as GGUF with llama.cpp's own tools, and proving the file in llama.cpp."""
