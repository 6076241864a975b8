"""The place for SSH configuration templates."""
