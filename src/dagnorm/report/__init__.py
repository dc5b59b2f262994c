"""Pictures of networks, fits and certificates, and the page that holds them. Nothing here fits.

``plots.py`` lists the pictures. For the report of a table's fit, read ``fit_results.py``, which
holds its figures, and then ``summary.py``, which puts them into words.
"""
