"""What carries weights, streams and results between ranks. The job's loop knows none of it."""
