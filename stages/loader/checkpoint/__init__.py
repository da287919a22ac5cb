"""A Hugging Face checkpoint as a source: a library's graph, pointed at safetensors files."""
