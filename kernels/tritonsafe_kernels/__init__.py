"""Triton kernels and their pure-torch fallbacks. Private: call them through `tritonsafe`.

Each op has a folder with `kernel.py`, which imports Triton, and fallbacks, which do not. Arguments
arrive validated. Nothing here knows a framework or reads a setting.
"""
