"""The one request flow: identify, price, decide, answer, settle. It starts in flow.py."""
