"""Running finished programs: memory, threads and the cache. Internal."""
