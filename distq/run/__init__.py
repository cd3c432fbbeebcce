"""What a job needs besides the maths: checks at the start, the journal, the log, the output."""
