"""The quantization methods, as functions from arrays to arrays. None of them knows of ranks.

A method that must sum or divide work in mid-course takes a plain function for that.
"""
