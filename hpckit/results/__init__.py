"""What a run has produced: looking into it, and moving it."""
