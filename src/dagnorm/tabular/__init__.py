"""The learner for tables. Read ``estimators/fitting.py`` first."""
