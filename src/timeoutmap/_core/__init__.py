"""Data and rules. Nothing here starts a thread or does I/O; time is whole nanoseconds."""
