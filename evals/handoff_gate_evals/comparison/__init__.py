"""Episodes in, a verdict out: fair pairs, failure classes, statistics and the report."""
