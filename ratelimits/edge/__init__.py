"""Refusing floods before they reach Django: a neutral description, and renderers of it."""
