"""The request handlers, with one module for each group of routes. `app.py` maps paths to them."""
