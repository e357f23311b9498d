"""Deadlines in memory: the time that they are held against, and the sweeps that find them due."""
