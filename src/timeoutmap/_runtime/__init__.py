"""Threads, loops and processes: what runs the rules and delivers their events."""
