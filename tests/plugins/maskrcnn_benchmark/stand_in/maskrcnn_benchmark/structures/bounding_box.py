"""A stand-in. See ../../../README.md."""


class BoxList:
    def __init__(self, bbox, size, mode="xyxy"):
        self.bbox, self.size = bbox.float(), size

    def __len__(self):
        return len(self.bbox)

    def area(self):
        return (self.bbox[:, 2:] - self.bbox[:, :2] + 1).prod(1)

    def convert(self, mode):
        return self
