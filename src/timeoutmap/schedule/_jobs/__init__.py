"""What a job is, the rules that change its state, and the runs that carry it out."""
