"""What the API's customers can read: their own usage, and the public plans."""
