"""Records NumPy functions as graphs of ops, and saves and exports them."""
