"""The scikit-learn estimators: fitting a table, and all that follows from a fit."""
