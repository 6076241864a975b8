"""The shell text of every job, as Jinja templates."""
