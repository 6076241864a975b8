"""Models and data sets: pinned, fetched into one cache, and shown to a job as if it were online."""
