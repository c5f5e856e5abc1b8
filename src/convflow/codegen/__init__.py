"""Plans to machine code. Internal."""
