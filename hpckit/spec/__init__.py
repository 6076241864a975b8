"""Files and flags become frozen, typed values, with line numbers for errors."""
