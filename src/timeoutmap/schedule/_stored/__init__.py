"""Jobs in a store: their records, this process's claims, and its declarations."""
