"""Making ready what a job needs before it is queued: its frozen code."""
