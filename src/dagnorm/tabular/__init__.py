"""The learner for tables, behind `PathNormRegressor` and `PathNormClassifier`.

Read ``estimators/fitting.py`` first: it takes a fit from the table to the certificate. Each of
these packages imports only those listed before it:

- ``features`` turns typed columns into the numbers that a network reads;
- ``losses`` holds what the optimiser minimises;
- ``targets`` turns labels into what a loss compares with, and outputs back into predictions;
- ``training`` finds a network with a small loss and a small path norm;
- ``compression`` finds one with a short code, for ``select="certificate"``;
- ``estimators`` holds the scikit-learn classes, `evaluate`, model files and the ONNX export.
"""
