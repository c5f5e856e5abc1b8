"""Running within `memory_limit`. Only programs that have one import this."""
