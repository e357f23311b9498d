"""Several processes on one SQLite file, on one thread and a simulated clock, driven by a seed.

Read `run.py` first, which puts the parts together:

- `world.py` has the time, the processes, and the store with its faults.
- `faults.py` has the things that go wrong, a function each.
- `keys.py` and `jobs.py` have the subjects, which make calls on the library as a program would.
- `model.py` has what is promised of keys and groups, and knows nothing of the library.

To simulate a new feature, add its calls to a subject, or add a subject to `run.SUBJECTS`. Take all
chance from `world.random`, and never loop over a set, or a seed would no longer replay.
"""
