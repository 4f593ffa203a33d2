"""A stand-in. See ../../../README.md."""


class Matcher:
    BELOW_LOW_THRESHOLD, BETWEEN_THRESHOLDS = -1, -2

    def __init__(self, high, low, rescue):
        self.high_threshold, self.low_threshold, self.allow_low_quality_matches = high, low, rescue

    def __call__(self, matrix):
        best, owners = matrix.max(0)
        result = owners.clone()
        result[best < self.high_threshold] = self.BETWEEN_THRESHOLDS
        result[best < self.low_threshold] = self.BELOW_LOW_THRESHOLD
        if self.allow_low_quality_matches:
            self.set_low_quality_matches_(result, owners, matrix)
        return result

    def set_low_quality_matches_(self, result, owners, matrix):
        for row in matrix:
            result[row == row.max()] = owners[row == row.max()]
