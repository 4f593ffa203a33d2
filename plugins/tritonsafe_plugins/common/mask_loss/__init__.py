"""What the mask losses of ultralytics and RTMDet-Ins share."""
