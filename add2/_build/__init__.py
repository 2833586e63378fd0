"""How add2 is compiled. Nothing here imports add2, which may not be built yet."""
