"""Pages for customers, of their usage and the plans, and what the admin and the portal share."""
