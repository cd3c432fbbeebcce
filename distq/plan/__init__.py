"""What a job will store, how its ranks share it, and what it takes in memory, disk and time."""
