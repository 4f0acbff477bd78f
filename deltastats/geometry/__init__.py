"""Array operations on boxes. Inside the package, N boxes are a (4, N) array of x1, y1, x2, y2."""
