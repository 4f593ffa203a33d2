"""Running a function on some of its rows at a time, for `InPieces`."""
