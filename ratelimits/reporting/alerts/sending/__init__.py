"""From an alert to its messages, through the outbox, to each recipient's channel."""
