"""A checkpoint as one MLX function, for the C++ runner."""
