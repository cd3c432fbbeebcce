"""Compare distq's output, in stock mlx-lm, with what transformers makes of the source."""
