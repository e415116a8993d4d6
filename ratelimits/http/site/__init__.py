"""What the site has in its URLs and its MIDDLEWARE, and calling its own functions."""
