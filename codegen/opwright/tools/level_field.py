"""A process in which no side of a comparison pays for page faults."""

#: malloc then keeps the memory that is freed. It reads these when the process starts.
LEVEL_FIELD = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    "OPWRIGHT_HUGE_PAGES": "0",
}
