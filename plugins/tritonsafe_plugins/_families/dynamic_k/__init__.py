"""Matching with a dynamic k, as in SimOTA and RTMDet."""
