"""A file for each step of `job.py` that does maths on a model, and what those steps share."""
