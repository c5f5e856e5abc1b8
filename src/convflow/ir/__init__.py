"""Data structures: sizes, graphs, plans of kernels, and finished programs. Internal."""
