"""Alert rules and channels, the alerts that rules open, and the outbox."""
