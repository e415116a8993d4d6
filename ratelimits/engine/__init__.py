"""Counting: rates, the Lua script, its two hosts, and what happens when Redis fails."""
