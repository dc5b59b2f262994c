"""The scikit-learn estimators, and all that follows from a fit.

``base.py`` holds the methods that a user calls. Read ``fitting.py`` first, and then
``prediction.py``. ``evaluation.py`` scores a fit, ``saving.py`` writes it and ``export.py`` turns
it into ONNX.
"""
