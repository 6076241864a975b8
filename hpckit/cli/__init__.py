"""A module for each command: parse, call, print. Commands import what they call late, to keep `--help` fast."""
