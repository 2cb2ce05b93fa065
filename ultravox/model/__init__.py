"""The model, copied file by file into every saved folder.

Its modules therefore import only each other, torch, transformers (with its own dependencies) and numpy.
"""
