"""Rotated NMS without the N x N matrix."""
