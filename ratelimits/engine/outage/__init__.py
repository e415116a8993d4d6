"""Limiting without Redis. Start reading at fallback.py."""
