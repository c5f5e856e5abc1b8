"""The operators: primitives, and the functions that check operands and build them. Internal."""
