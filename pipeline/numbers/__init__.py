"""Element types, their limits, casts between them, and byte sizes."""
