"""What all that keeps its keys in a store is built from: the outbox, the log reader, groups."""
