"""The steps of `distq improve`, which trains a finished checkpoint to match its source."""
