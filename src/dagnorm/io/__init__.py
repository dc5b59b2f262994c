"""Reading and writing files. Readers return plain arrays and records, and never run a file's code.

Read ``disk`` first: every file is opened and replaced through it, and ``guard`` keeps a command's
outputs off its inputs. Then there is one file for each format:

- ``tables/`` reads a table, and ``writing`` writes one;
- ``model_file`` is the file of a fitted estimator;
- ``checkpoint`` is a PyTorch model's weights, whose ``pickles`` are read as data only;
- ``program`` is a .pt2 archive from ``torch.export``.
"""
