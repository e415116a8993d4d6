"""Rows turned into frozen values, and how each process keeps them current."""
