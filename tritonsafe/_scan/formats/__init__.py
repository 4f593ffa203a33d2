"""One reader for each format of labels."""
