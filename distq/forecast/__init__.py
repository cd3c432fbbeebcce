"""What a job will take in time, memory, disk and traffic, and how its ranks should share it."""
