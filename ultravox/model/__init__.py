"""All that a saved model runs without this package. `bundling.py` joins it into the one file that the folder carries.

These modules therefore import only each other, torch, transformers (with its own dependencies) and numpy.
"""
