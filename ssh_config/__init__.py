"""The SSH settings that hpckit writes, as Jinja templates."""
