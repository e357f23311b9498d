"""A map on a SQL database: one rule and one set of queries, for SQLite and PostgreSQL alike."""
