"""The steps of `job.py` that run a model: they feed `methods/`, and divide that work over ranks."""
