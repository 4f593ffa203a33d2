"""A stand-in. See ../../../README.md."""


class BoxList:
    def __init__(self, bbox, size, mode="xyxy"):
        self.bbox, self.size = bbox.float(), size

    def __len__(self):
        return len(self.bbox)

    def convert(self, mode):
        return self
